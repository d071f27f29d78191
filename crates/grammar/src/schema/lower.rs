//! Turns the schemas that hold for a value into a rule, once for each distinct set of them.

use std::collections::{HashMap, HashSet};

use serde_json::{Map, Value};

use super::cases::{Case, sole};
use super::document::Document;
use super::field::Drafts;
use super::grammar::{Alternatives, Grammar, RuleId, Symbol};
use super::string::{Quoting, Strings};
use super::types::Types;
use super::{Purpose, broken, too_complex};
use crate::Result;
use crate::terminal::Terminal;

/// A unit is about a symbol of the grammar, or a microsecond.
const FUEL: usize = 300_000;
const MAX_CASES: usize = 256;

pub struct Lowered {
    pub grammar: Grammar,
    pub start: RuleId,
    pub drafts: Drafts,
    pub fuel: usize,
    pub has_clash: bool,
}

pub struct Lowering<'a> {
    pub document: &'a Document,
    pub strict: bool,
    /// Whether a part has given way to a later one.
    pub has_clash: bool,
    /// Beyond this many, a further choice on the same value is left to the final check.
    pub max_cases: usize,
    pub strings: Strings,
    grammar: Grammar,
    rules: HashMap<(Vec<*const Value>, Types), RuleId>,
    /// Rules that are named and not yet written. Recursion ends here, since each is named once.
    pending: Vec<(RuleId, Vec<&'a Value>, Types)>,
    /// The subschema behind a value's rule.
    origins: HashMap<RuleId, &'a Value>,
    spent: usize,
}

impl<'a> Lowering<'a> {
    fn new(document: &'a Document, strict: bool, max_cases: usize) -> Self {
        let (strings, grammar, rules, pending, origins, spent) = Default::default();
        Self { document, strict, has_clash: false, max_cases, strings, grammar, rules, pending, origins, spent }
    }

    /// Lowers a document as exactly as the fuel allows.
    pub fn run(document: &'a Document, strict: bool, purpose: Purpose) -> Result<Lowered> {
        let mut exact = Self::new(document, strict, MAX_CASES);
        match exact.lower(purpose) {
            Err(_) if exact.spent > FUEL => {
                Self::new(document, strict, 1).lower(purpose).map(|rough| Lowered { fuel: FUEL + rough.fuel, ..rough })
            }
            outcome => outcome,
        }
    }

    /// The rule for the values of these types that fit all of `schemas`.
    pub fn value(&mut self, mut schemas: Vec<&'a Value>, types: Types) -> Result<RuleId> {
        self.spend(schemas.len())?;
        for schema in schemas.iter_mut().filter(|schema| sole(schema, "$ref").is_some()) {
            *schema = self.document.target(schema).unwrap_or(schema);
        }
        let mut seen = HashSet::new();
        let says_nothing = |schema: &Value| *schema == true || schema.as_object().is_some_and(Map::is_empty);
        schemas.retain(|&schema| !says_nothing(schema) && seen.insert(schema as *const Value));
        let key = (schemas.iter().map(|&schema| schema as *const _).collect(), types);
        if let Some(&id) = self.rules.get(&key) {
            return Ok(id);
        }
        let id = self.add(Vec::new())?;
        self.rules.insert(key, id);
        self.origins.extend(schemas.first().map(|&schema| (id, schema)));
        self.pending.push((id, schemas, types));
        Ok(id)
    }

    pub fn add(&mut self, alternatives: Alternatives) -> Result<RuleId> {
        self.spend(size(&alternatives))?;
        self.grammar.rules.push(alternatives);
        Ok(self.grammar.rules.len() - 1)
    }

    pub fn spend(&mut self, fuel: usize) -> Result<()> {
        self.spent += fuel;
        if self.spent > FUEL { Err(too_complex()) } else { Ok(()) }
    }

    fn lower(&mut self, purpose: Purpose) -> Result<Lowered> {
        let root = vec![self.document.root()];
        let (start, drafts) = match purpose {
            Purpose::Answer => (self.value(root, Types::all())?, Drafts::default()),
            Purpose::Arguments => (self.value(root, Types::OBJECT)?, self.fields()?),
        };
        while let Some((id, schemas, types)) = self.pending.pop() {
            let mut alternatives = Vec::new();
            for case in self.viable_cases(&schemas)? {
                let more = self.alternatives(&case, types)?;
                self.spend(size(&more))?;
                alternatives.extend(more);
            }
            self.grammar.rules[id] = alternatives;
        }
        let productive = self.grammar.productive();
        if !productive[start] {
            return Err(broken(&self.blame(start, &productive), "it is unsatisfiable: no value can fit"));
        }
        self.grammar.prune(&productive);
        Ok(Lowered {
            grammar: std::mem::take(&mut self.grammar),
            start,
            drafts,
            fuel: self.spent,
            has_clash: self.has_clash,
        })
    }

    /// Unless strict, the earlier parts of an impossible value give way to the later ones.
    pub fn viable_cases(&mut self, schemas: &[&'a Value]) -> Result<Vec<Case<'a>>> {
        let mut cases = self.cases(schemas)?;
        let is_merged = |case: &Case| case.parts.len() > 1 && (schemas.len() > 1 || case.has("allOf"));
        while !self.strict && cases.iter().any(is_merged) && !self.any_possible(&cases)? {
            cases.iter_mut().for_each(Case::give_way);
            self.has_clash = true;
        }
        Ok(cases)
    }

    fn any_possible(&mut self, cases: &[Case<'a>]) -> Result<bool> {
        for case in cases {
            self.spend(case.parts.len())?;
            if !self.alternatives(case, Types::all())?.is_empty() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn alternatives(&mut self, case: &Case<'a>, wanted: Types) -> Result<Alternatives> {
        self.spend(case.parts.len())?;
        if let Some(values) = self.listed(case, wanted)? {
            return Ok(literals(&values));
        }
        let types = case.types(wanted) & case.implied_types();
        let mut alternatives = Vec::new();
        if types.intersects(Types::NULL) {
            alternatives.push(vec![Symbol::token(())]);
        }
        if types.intersects(Types::BOOLEAN) {
            alternatives.extend([true, false].map(|value| vec![Symbol::token(value)]));
        }
        if types.intersects(Types::INTEGER | Types::FRACTION) {
            alternatives.extend(self.number(case, types)?.map(|number| vec![number]));
        }
        if types.intersects(Types::STRING) {
            alternatives.extend(self.string(case, Quoting::Json)?.map(|string| vec![string.into()]));
        }
        if types.intersects(Types::ARRAY) {
            alternatives.extend(self.array(case)?);
        }
        if types.intersects(Types::OBJECT) {
            alternatives.extend(self.object(case)?);
        }
        Ok(alternatives)
    }

    /// The values of an `enum` or a `const` that the keywords beside it allow.
    pub fn listed(&mut self, case: &Case<'a>, wanted: Types) -> Result<Option<Vec<&'a Value>>> {
        self.spend(case.all("enum").filter_map(Value::as_array).map(Vec::len).sum())?;
        let Some(values) = case.listed() else { return Ok(None) };
        let (types, mut allowed) = (case.types(wanted), Vec::new());
        for value in values.into_iter().filter(|value| types.intersects(Types::of(value))) {
            let fits = match value {
                Value::String(text) => self.string_fits(case, text)?,
                _ => value.as_f64().is_none_or(|number| super::number::fits(case, number)),
            };
            allowed.extend(fits.then_some(value));
        }
        Ok(Some(allowed))
    }

    /// The innermost subschema that keeps `start` from deriving anything.
    fn blame(&self, start: RuleId, productive: &[bool]) -> String {
        let mut seen = HashSet::from([start]);
        let next = |&id: &RuleId| self.grammar.children(id).find(|&child| !productive[child] && seen.insert(child));
        let origin = std::iter::successors(Some(start), next).filter_map(|id| self.origins.get(&id)).last();
        origin.map_or(String::new(), |origin| self.document.place_of(origin))
    }
}

fn size(alternatives: &Alternatives) -> usize {
    let size = |symbol: &Symbol| if let Symbol::Terminal(terminal) = symbol { 1 + terminal.len() / 16 } else { 1 };
    1 + alternatives.iter().flatten().map(size).sum::<usize>()
}

/// Scalars share one lexeme. Arrays and objects are spelled token by token, as their spacing is not yet known.
fn literals(values: &[&Value]) -> Alternatives {
    let (nested, scalars): (Vec<&Value>, Vec<_>) = values.iter().partition(|v| v.is_array() || v.is_object());
    let scalars: Vec<_> = scalars.iter().map(|value| Terminal::Literal(value.to_string())).collect();
    let scalars = (!scalars.is_empty()).then(|| vec![Terminal::Or(scalars).into()]);
    nested.into_iter().map(spell).chain(scalars).collect()
}

fn spell(value: &Value) -> Vec<Symbol> {
    let member =
        |(key, value): (&String, _)| [vec![Symbol::token(key.as_str()), Symbol::Mark(':')], spell(value)].concat();
    let (open, items, close): (_, Vec<_>, _) = match value {
        Value::Array(items) => ('[', items.iter().map(spell).collect(), ']'),
        Value::Object(map) => ('{', map.iter().map(member).collect(), '}'),
        scalar => return vec![Symbol::token(scalar.clone())],
    };
    [vec![Symbol::Mark(open)], items.join(&Symbol::Mark(',')), vec![Symbol::Mark(close)]].concat()
}
