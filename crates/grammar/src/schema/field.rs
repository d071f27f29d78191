//! A tool's arguments one by one, for the call formats that write a string raw and any other value as JSON.

use std::collections::HashMap;

use serde_json::Value;

use super::Schema;
use super::grammar::{RuleId, Symbol};
use super::lower::Lowering;
use super::string::{self, Quoting};
use super::types::Types;
use crate::terminal::Terminal;
use crate::{Result, Rule};

#[derive(Clone, Debug)]
pub struct Field {
    pub name: String,
    pub required: bool,
    pub text: Text,
    /// Its values that are not strings.
    pub json: Option<Schema>,
}

/// The strings that a field takes.
#[derive(Clone, Debug, PartialEq)]
pub enum Text {
    Never,
    Any,
    OneOf(Vec<String>),
    /// Those that match a Lark terminal, which has the schema's pattern, format and length.
    Matching(String),
}

impl Field {
    /// Whether raw text is JSON of a type that the field takes. Otherwise it is a string, byte for byte.
    pub fn is_json(&self, raw: &str) -> bool {
        let is_listed = matches!(&self.text, Text::OneOf(texts) if texts.iter().any(|text| text == raw));
        let fits = |value: &Value| self.json.as_ref().is_some_and(|json| json.0.types.intersects(Types::of(value)));
        !is_listed && serde_json::from_str(raw).is_ok_and(|value| fits(&value))
    }

    /// The field as a raw string, followed by `close`.
    pub fn text_rule(&self, close: &str) -> Option<Rule> {
        match &self.text {
            Text::Never => None,
            Text::Any => Some(Rule::TextUntil(close.into())),
            Text::OneOf(texts) => {
                // Whole lexemes: as a literal, `number` would lose its first letters to JSON's `null` beside it.
                let choices = texts.iter().map(|text| Rule::Regex(regex::escape(&format!("{text}{close}"))));
                Some(Rule::Choice(choices.collect()))
            }
            Text::Matching(terminal) => {
                let close = Terminal::Literal(close.into());
                let overrun = Terminal::Concat(vec![Terminal::any_text(), close.clone(), Terminal::regex("(?s:.+)")]);
                Some(Rule::Lark(format!("start: TEXT\nTEXT: {terminal} {close} & (~{overrun})")))
            }
        }
    }
}

/// Fields whose rules are not yet known to derive anything.
#[derive(Default)]
pub struct Drafts {
    fields: Vec<Draft>,
    others: Option<Draft>,
}

type Draft = (Field, RuleId, Types);

impl Drafts {
    /// `json` gives the schema for a rule, if it derives anything.
    pub fn finish(self, json: impl Fn(RuleId, Types) -> Option<Schema>) -> (Vec<Field>, Option<Field>) {
        let finish = |(field, rule, types): Draft| {
            Some(Field { json: json(rule, types), ..field })
                .filter(|field| field.json.is_some() || field.text != Text::Never)
        };
        (self.fields.into_iter().filter_map(finish).collect(), self.others.and_then(finish))
    }
}

impl<'a> Lowering<'a> {
    pub fn fields(&mut self) -> Result<Drafts> {
        let mut shapes = self.viable_cases(&[self.document.root()])?;
        shapes.retain(|shape| shape.types(Types::all()).intersects(Types::OBJECT));
        let (mut drafts, mut names, mut uses) = (Drafts::default(), Vec::new(), HashMap::<_, Vec<_>>::new());
        let mut others = Vec::new();
        for shape in &shapes {
            let members = self.members(shape)?;
            if self.other_member(shape, &members)?.is_some() {
                // Which pattern a key matches is left to the final check.
                others.push(Vec::from_iter(
                    shape.all("additionalProperties").filter(|_| !shape.has("patternProperties")),
                ));
            }
            for member in members {
                names.extend((!uses.contains_key(member.name)).then_some(member.name));
                uses.entry(member.name).or_default().push(member);
            }
        }
        for name in names {
            let required = uses[name].iter().filter(|member| member.required).count() == shapes.len();
            let schemas: Vec<_> = uses[name].iter().map(|member| member.schemas.as_slice()).collect();
            drafts.fields.push(self.draft(name, required, &schemas)?);
        }
        let others: Vec<_> = others.iter().map(Vec::as_slice).collect();
        drafts.others = (!others.is_empty()).then(|| self.draft("", false, &others)).transpose()?;
        Ok(drafts)
    }

    fn draft(&mut self, name: &str, required: bool, any_of: &[&[&'a Value]]) -> Result<Draft> {
        let (text, (rule, types)) = (self.text(any_of)?, self.non_strings(any_of)?);
        Ok((Field { name: name.into(), required, text, json: None }, rule, types))
    }

    /// The strings that fit any one of these sets of schemas.
    fn text(&mut self, any_of: &[&[&'a Value]]) -> Result<Text> {
        let mut ways = Vec::new();
        for schemas in any_of {
            let cases = self.viable_cases(schemas)?;
            if cases
                .iter()
                .any(|case| case.types(case.implied_types()).intersects(Types::STRING) && string::is_free(case))
            {
                return Ok(Text::Any);
            }
            if let Terminal::Or(more) = self.strings_of(schemas, Quoting::Raw)? {
                ways.extend(more);
            }
        }
        let texts = ways.iter().map(|way| if let Terminal::Literal(text) = way { Some(text.clone()) } else { None });
        Ok(match texts.collect::<Option<Vec<_>>>() {
            Some(texts) if texts.is_empty() => Text::Never,
            Some(texts) => Text::OneOf(texts),
            None => Text::Matching(Terminal::Or(ways).to_string()),
        })
    }

    fn non_strings(&mut self, any_of: &[&[&'a Value]]) -> Result<(RuleId, Types)> {
        let wanted = Types::all() - Types::STRING;
        let (mut alternatives, mut types) = (Vec::new(), Types::empty());
        for schemas in any_of {
            alternatives.push(vec![Symbol::Rule(self.value(schemas.to_vec(), wanted)?)]);
            for case in self.viable_cases(schemas)? {
                types = match self.listed(&case, wanted)? {
                    Some(values) => values.into_iter().fold(types, |types, value| types | Types::of(value)),
                    None => types | case.types(wanted) & case.implied_types(),
                };
            }
        }
        Ok((self.add(alternatives)?, types))
    }
}
