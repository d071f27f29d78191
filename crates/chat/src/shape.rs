//! What an answer may be: free text, JSON of some schema, calls to some tools. And the grammar that says so.

use std::collections::HashSet;
use std::sync::LazyLock;

use regex::Regex;
use serde_json::json;
use tallow_grammar::{Field, Reading, Rule, Schema, Scope, Spacing};

use crate::answer::Place;
use crate::dialect::{Arguments, Dialect, pattern};
use crate::tool::MAX_NAME_BYTES;
use crate::{Error, OutputFormat, Request, Result, Syntax, Tool, ToolChoice, ToolName};

/// For all of a request's tools together. A coding agent's take a twentieth of it.
const MAX_FUEL: usize = 1_000_000;

pub struct Shape {
    pub(crate) schema: Option<Schema>,
    pub(crate) tools: Vec<Callable>,
    pub(crate) scope: Scope,
    pub(crate) is_bound: bool,
    pub(crate) must_call: bool,
    pub(crate) single_call: bool,
}

pub(crate) struct Callable {
    pub name: ToolName,
    /// The name as the model writes it.
    pub spelling: String,
    pub form: Form,
}

pub(crate) enum Form {
    Object(Schema),
    /// Free text, written as an object's one argument.
    Text(Schema),
    /// Text of the client's own grammar. No closing marker could be told from it, so it runs to the end of the turn.
    Bare(Rule),
}

impl Shape {
    pub(crate) fn new(request: &Request, sorts_keys: bool, scope: Scope) -> Result<Self> {
        let schema = match &request.format {
            OutputFormat::Text => None,
            OutputFormat::JsonObject => Some(Schema::new(&json!({"type": "object"}), true, scope)),
            OutputFormat::JsonSchema { schema, strict } => Some(Schema::new(schema, reading(request, *strict), scope)),
        };
        let schema = schema.transpose().map_err(|error| Error::invalid(format!("the answer's schema: {error}")))?;

        let mut seen = HashSet::new();
        let chosen = request.all_tools().filter(|tool| request.may_call(tool));
        let chosen: Vec<_> = chosen.filter(|tool| seen.insert(tool.name.to_string())).collect();
        match (&request.tool_choice, chosen.len()) {
            (ToolChoice::Named(name), 0) => Err(format!("tool_choice names `{name}`, which is not among the tools")),
            (ToolChoice::Required, 0) => Err("tool_choice requires a call, and there are no tools".to_owned()),
            _ => Ok(()),
        }
        .map_err(Error::invalid)?;
        let mut fuel = 0;
        let callable = |tool| {
            let callable = Callable::new(tool, request, sorts_keys, scope)?;
            if let Form::Object(schema) = &callable.form {
                fuel += schema.fuel();
            }
            if fuel > MAX_FUEL {
                Err(Error::invalid("the tools' schemas are too complex together"))
            } else {
                Ok(callable)
            }
        };
        Ok(Self {
            schema,
            tools: chosen.into_iter().map(callable).collect::<Result<_>>()?,
            scope,
            is_bound: request.is_bound(),
            must_call: request.must_call(),
            single_call: request.single_call || matches!(request.tool_choice, ToolChoice::Named(_)),
        })
    }

    /// The grammar, for a turn that begins at `start`. `None` for free text.
    pub(crate) fn rule(&self, dialect: &Dialect, start: Place) -> Option<Rule> {
        let preface = if self.is_bound { dialect.preface } else { "" };
        let calls = (!self.tools.is_empty()).then(|| self.calls(dialect, preface));
        if !self.is_bound {
            return calls;
        }
        let (before_json, before_calls) = match (&dialect.answer, start) {
            (None, _) => ("", ""),
            (Some(frame), Place::Between) => (frame.open, ""),
            (Some(frame), _) => ("", frame.close),
        };
        let json = self.schema.clone().filter(|_| !self.must_call).map(|schema| Rule::Json(schema, Spacing::Compact));
        let after = |marker, rule: Option<Rule>| rule.map(|rule| Rule::Sequence(vec![literal(marker), rule]));
        Some(Rule::Choice(after(before_json, json).into_iter().chain(after(before_calls, calls)).collect()))
    }

    fn calls(&self, dialect: &Dialect, preface: &str) -> Rule {
        let any_call = |head: &str, bare: bool| {
            let tools = self.tools.iter().filter(|tool| matches!(tool.form, Form::Bare(_)) == bare);
            let calls: Vec<_> = tools.map(|tool| tool.rule(dialect, head)).collect();
            (!calls.is_empty()).then_some(Rule::Choice(calls))
        };
        let first = [preface, &dialect.first_head()].concat();
        let next = dialect.next_head().filter(|_| !self.single_call);
        let later_call = |bare| next.as_ref().and_then(|next| any_call(next, bare));
        let series = any_call(&first, false).map(|call| {
            let more = later_call(false).map(|call| Rule::Repeat(call.into()));
            let ending = Rule::Choice([literal(dialect.close)].into_iter().chain(later_call(true)).collect());
            Rule::Sequence([call].into_iter().chain(more).chain([ending]).collect())
        });
        Rule::Choice(series.into_iter().chain(any_call(&first, true)).collect())
    }
}

impl Callable {
    fn new(tool: &Tool, request: &Request, sorts_keys: bool, scope: Scope) -> Result<Self> {
        static NAME: LazyLock<Regex> = LazyLock::new(|| pattern::matcher("{name}"));
        let spelling = tool.name.to_string();
        if spelling.len() > MAX_NAME_BYTES || NAME.find(&spelling).is_none_or(|found| found.len() < spelling.len()) {
            return Err(Error::invalid(format!(
                "the tool name `{spelling:.MAX_NAME_BYTES$}` must be 1 to {MAX_NAME_BYTES} bytes on one line, without \" \\ < > [ ]"
            )));
        }
        let mut parameters = tool.parameters();
        if sorts_keys {
            parameters.sort_all_objects();
        }
        let schema = |strict| {
            let broken = |error| Error::invalid(format!("the parameters of the tool `{spelling}`: {error}"));
            Schema::for_arguments(&parameters, reading(request, strict), scope).map_err(broken)
        };
        let form = match &tool.syntax {
            Syntax::Json { strict, .. } => Form::Object(schema(*strict)?),
            Syntax::Text => Form::Text(schema(true)?),
            Syntax::Regex(regex) => Form::Bare(Rule::Regex(regex.clone())),
            Syntax::Lark(grammar) => Form::Bare(Rule::Lark(grammar.clone())),
        };
        Ok(Self { name: tool.name.clone(), spelling, form })
    }

    fn rule(&self, dialect: &Dialect, head: &str) -> Rule {
        let named = |pattern| pattern::rule(pattern, "name", &literal(&self.spelling));
        let mut parts = match head.strip_prefix(r#"{"name""#) {
            // A JSON answer may start alike, and its key would swallow a literal.
            Some(rest) => vec![literal("{"), Rule::word(r#""name""#), named(rest)],
            None => vec![named(head)],
        };
        match &self.form {
            Form::Bare(rule) => parts.extend([literal(dialect.gap_before_bare_input()), rule.clone()]),
            Form::Object(schema) | Form::Text(schema) => {
                parts.extend([arguments(schema, &dialect.arguments), literal(dialect.end)]);
            }
        }
        Rule::Sequence(parts)
    }
}

fn arguments(schema: &Schema, style: &Arguments) -> Rule {
    let (text_key, json_key, end, none) = match *style {
        Arguments::Json(spacing) => return Rule::Json(schema.clone(), spacing),
        Arguments::Tagged { text_key, json_key, end, none } => (text_key, json_key, end, none),
    };
    let argument = |field: &Field, name: Rule| {
        let key = |pattern| pattern::rule(pattern, "key", &name);
        let text = field.text_rule(end).map(|text| vec![key(text_key), text]);
        let json = field.json.clone().map(|json| vec![key(json_key), Rule::Json(json, Spacing::Spaced), literal(end)]);
        Rule::Choice(text.into_iter().chain(json).map(Rule::Sequence).collect())
    };
    let others = schema.other_fields().map(|field| {
        let except = schema.fields().iter().map(|field| field.name.clone()).collect();
        Rule::Repeat(argument(field, Rule::Word { regex: pattern::KEY.into(), except }).into())
    });
    let listed = |field: &Field| {
        // A free key would swallow a literal one.
        let rule = argument(field, if others.is_some() { Rule::word(&field.name) } else { literal(&field.name) });
        if field.required { rule } else { Rule::Optional(rule.into()) }
    };
    let listed = Rule::Sequence(schema.fields().iter().map(listed).chain(others.clone()).collect());
    let needs_some = schema.fields().iter().any(|field| field.required);
    if none.is_empty() || needs_some { listed } else { Rule::Choice(vec![listed, literal(none)]) }
}

fn literal(text: &str) -> Rule {
    Rule::Literal(text.to_owned())
}

fn reading(request: &Request, strict: bool) -> Reading {
    if request.forgives_schemas { Reading::LenientAndChecked } else { strict.into() }
}
