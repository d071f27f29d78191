//! Model cards: the name that a model is served under, and its settings.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use serde::{Deserialize, Deserializer};
use tallow_chat::{Effort, Sampling};
use tallow_engine::LONGEST_DRAFT;
use tallow_kernels::Bits;
use tallow_ledger::{Money, Price};
use tallow_model::LoadOptions;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Card {
    pub id: String,
    /// A folder, or a hub id with an optional `@revision`.
    #[serde(default)]
    pub source: String,
    /// In place of a source, for a *profile*: the model whose weights it runs on.
    pub base: Option<String>,
    /// What a profile reads before each conversation.
    pub instructions: Option<String>,
    pub price: Option<Price>,
    /// For each web search that succeeds.
    pub search_price: Option<Money>,
    #[serde(default)]
    pub metering: Metering,
    /// For requests that set none.
    #[serde(default, deserialize_with = "effort")]
    pub effort: Option<Effort>,
    pub temperature: Option<f64>,
    pub top_p: Option<f64>,
    #[serde(default)]
    pub aliases: Vec<String>,
    #[serde(default, deserialize_with = "bits")]
    pub quantize: Option<Bits>,
    #[serde(default)]
    pub float_vocabulary: bool,
    /// Where weights that are quantized at load are kept. It is the server's to set.
    #[serde(skip)]
    pub cache: Option<PathBuf>,
    /// The source of a small model with the same tokenizer, which guesses this one's tokens.
    pub draft: Option<String>,
    /// A length for every draft, in place of the one that is measured to pay. Zero turns speculation off.
    pub draft_tokens: Option<usize>,
    pub default_max_tokens: Option<NonZeroUsize>,
    /// How the model writes calls, where its template doesn't show that.
    pub dialect: Option<String>,
    #[serde(default)]
    pub response_format: JsonSupport,
}

/// The most that a model accepts as its answer's format.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum JsonSupport {
    None,
    JsonObject,
    #[default]
    JsonSchema,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Metering {
    #[default]
    PerToken,
    /// A request uses one of its account's daily calls.
    PerCall,
}

impl Card {
    pub fn parse(toml: &str) -> Result<Self, toml::de::Error> {
        let card: Self = toml::from_str(toml)?;
        card.check().map(|()| card).map_err(serde::de::Error::custom)
    }

    fn check(&self) -> Result<(), String> {
        let has_weights = !self.source.is_empty()
            || self.quantize.is_some()
            || self.float_vocabulary
            || self.dialect.is_some()
            || self.draft.is_some()
            || self.draft_tokens.is_some();
        let draft_rule = format!("draft_tokens may be at most {LONGEST_DRAFT}");
        let rules = [
            (self.names().any(|name| name.trim().is_empty()), "its id and aliases may not be empty"),
            (
                self.is_profile() && has_weights,
                "a profile takes its source, quantize, float_vocabulary, dialect and drafts from its base",
            ),
            (
                !self.is_profile() && self.instructions.is_some(),
                "instructions are for a profile, which has a base and no source",
            ),
            (self.draft_tokens > Some(LONGEST_DRAFT), &draft_rule),
            (self.metering == Metering::PerCall && self.price.is_some(), "a model metered per call has no price"),
            (self.search_price.is_some() && !self.is_metered(), "a search_price needs a price, or metering per call"),
            (self.search_price.is_some_and(Money::is_negative), "a price may not be negative"),
        ];
        match rules.into_iter().find(|&(is_broken, _)| is_broken) {
            Some((_, rule)) => Err(rule.into()),
            None => self.sampling().check(usize::MAX).map_err(|error| error.message),
        }
    }

    pub fn is_profile(&self) -> bool {
        self.base.is_some()
    }

    pub fn is_metered(&self) -> bool {
        self.price.is_some() || self.metering == Metering::PerCall
    }

    pub(crate) fn sampling(&self) -> Sampling {
        Sampling { temperature: self.temperature, top_p: self.top_p, ..Sampling::default() }
    }

    pub fn load_options(&self) -> LoadOptions<'_> {
        LoadOptions {
            quantize: self.quantize,
            float_vocabulary: self.float_vocabulary,
            cache: self.cache.as_deref(),
            ..LoadOptions::default()
        }
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        std::iter::once(&self.id).chain(&self.aliases).map(String::as_str)
    }

    pub fn answers_to(&self, name: &str) -> bool {
        let folded = |name: &str| name.chars().flat_map(char::to_lowercase).collect::<String>();
        let name = folded(name);
        self.names().any(|own| folded(own) == name)
    }
}

fn bits<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Bits>, D::Error> {
    String::deserialize(deserializer)?.parse().map(Some).map_err(serde::de::Error::custom)
}

fn effort<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Effort>, D::Error> {
    let name = String::deserialize(deserializer)?;
    let unknown = || serde::de::Error::unknown_variant(&name, &["none", "low", "medium", "high", "max"]);
    Effort::named(&name).map(Some).ok_or_else(unknown)
}
