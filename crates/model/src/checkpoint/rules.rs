//! The settings that a `quantization_config` gives to some layers, or to all.

use std::collections::{BTreeSet, HashMap};

use regex::{RegexSet, RegexSetBuilder};
use serde_json::Value;

use crate::{Error, Result};

/// Enough for a pattern for each of 40,000 layers.
const MAX_AUTOMATON_BYTES: usize = 128 << 20;

#[derive(Default)]
pub struct Rules {
    /// By whole components of a name. An MoE config can list every expert.
    named: HashMap<String, Rule>,
    patterns: RegexSet,
    of_patterns: Vec<Rule>,
    general: Vec<Rule>,
    pub group_sizes: BTreeSet<usize>,
    /// A pattern that only Python can match, and that says whether its layers are symmetric.
    pub unmatchable: Option<String>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Rule {
    pub group_size: Option<usize>,
    pub symmetric: Option<bool>,
    /// Whether inputs were put into groups out of order, so that an index must come with them.
    pub reordered: Option<bool>,
}

impl Rules {
    pub fn new(config: &Value) -> Result<Self> {
        let entries = |key: &str| config[key].as_object().into_iter().flatten();
        let overrides = entries("extra_config").chain(entries("dynamic")).map(|(key, own)| (key.as_str(), own));
        let schemes = entries("config_groups").flat_map(|(_, group)| {
            let targets = group["targets"].as_array().into_iter().flatten();
            targets.filter_map(|target| Some((target.as_str()?, &group["weights"])))
        });
        let all = overrides.chain(schemes).chain([("Linear", config)]).map(|(key, own)| (key, Rule::new(own)));

        let (mut rules, mut patterns) = (Self::default(), Vec::new());
        for (key, rule) in all.filter(|(_, rule)| *rule != Rule::default()) {
            rules.group_sizes.extend(rule.group_size);
            match key.trim_start_matches("+:").trim_start_matches("re:") {
                "Linear" => rules.general.push(rule),
                name if name.chars().all(|c| c.is_alphanumeric() || "._".contains(c)) => {
                    rules.named.entry(name.into()).or_insert(rule);
                }
                pattern if regex_syntax::parse(pattern).is_ok() => {
                    patterns.push(pattern);
                    rules.of_patterns.push(rule);
                }
                pattern if rule.symmetric.is_some() => rules.unmatchable = Some(pattern.into()),
                _ => {}
            }
        }
        let too_large = |_| Error::unsupported("a quantization_config with such large patterns", "names of layers");
        rules.patterns = RegexSetBuilder::new(patterns).size_limit(MAX_AUTOMATON_BYTES).build().map_err(too_large)?;
        Ok(rules)
    }

    /// The first value that a rule for the layer gives, from the most particular rule on.
    pub fn setting<T>(&self, layer: &str, read: impl Fn(&Rule) -> Option<T>) -> Option<T> {
        let components: Vec<_> = layer.split('.').collect();
        let runs = (1..=components.len()).rev().flat_map(|len| components.windows(len));
        let named = runs.filter_map(|run| self.named.get(&run.join(".")));
        let matching = self.patterns.matches(layer).into_iter().map(|index| &self.of_patterns[index]);
        named.chain(matching).chain(&self.general).find_map(read)
    }
}

impl Rule {
    fn new(settings: &Value) -> Self {
        let group_size = settings["group_size"].as_u64().or(settings["q_group_size"].as_u64());
        let symmetric = settings["sym"].as_bool().or(settings["symmetric"].as_bool());
        let is_static = settings["static_groups"] == true || settings["meta"]["static_groups"] == true;
        let reordered = match &settings["actorder"] {
            Value::Bool(by_group) => Some(*by_group),
            Value::String(order) => Some(["group", "dynamic"].contains(&order.as_str())),
            _ => settings["desc_act"].as_bool().map(|by_activation| by_activation && !is_static),
        };
        let group_size = group_size.filter(|size| (1..1 << 32).contains(size)).map(|size| size as usize);
        Self { group_size, symmetric, reordered }
    }
}
