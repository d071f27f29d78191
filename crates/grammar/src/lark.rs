//! Writes a rule in Lark, each distinct part once.

use std::collections::HashMap;

use blake3::Hash;
use llguidance::api::{GrammarWithLexer, TopLevelGrammar};

use crate::schema::Symbol;
use crate::terminal::Terminal;
use crate::{Error, Result, Rule, Schema, Scope, Spacing, client};

const MAX_BYTES: usize = 2 << 20;

pub fn write(rule: &Rule) -> Result<TopLevelGrammar> {
    let mut writer = Writer::default();
    let start = writer.rule(rule)?;
    writer.define("start", &start)?;
    let main = GrammarWithLexer::from_lark(writer.text);
    let grammars = [main].into_iter().chain(writer.foreign).collect();
    Ok(TopLevelGrammar { grammars, max_tokens: None })
}

#[derive(Default)]
struct Writer {
    text: String,
    /// Clients' grammars, each with names and ignored text of its own.
    foreign: Vec<GrammarWithLexer>,
    bytes: usize,
    names: usize,
    rules: HashMap<Hash, String>,
    terminals: HashMap<String, String>,
}

impl Writer {
    /// Defines a rule, and returns its name.
    fn rule(&mut self, rule: &Rule) -> Result<String> {
        let key = rule.key(Scope::default());
        if let Some(name) = self.rules.get(&key) {
            return Ok(name.clone());
        }
        let body = match rule {
            Rule::Literal(text) => self.literal(text)?,
            Rule::Json(schema, spacing) => self.json(schema, *spacing)?,
            Rule::TextUntil(close) => self.until(Terminal::any_text(), close)?,
            Rule::Regex(regex) => client::regex(regex)?.to_string(),
            Rule::Word { regex, except } => {
                let others = except.iter().map(|word| Terminal::Literal(word.clone()));
                let word = client::regex(regex)?;
                self.terminal(
                    &if except.is_empty() { word } else { word.except(Terminal::Or(others.collect())) }.to_string(),
                )?
            }
            Rule::Lark(grammar) => self.foreign(grammar)?,
            Rule::Sequence(rules) => self.sequence(rules)?,
            Rule::Choice(rules) if rules.is_empty() => return Err(Error("there is nothing to choose from".into())),
            Rule::Choice(rules) => rules.iter().map(|rule| self.rule(rule)).collect::<Result<Vec<_>>>()?.join(" | "),
            Rule::Optional(rule) => self.rule(rule)? + "?",
            Rule::Repeat(rule) => self.rule(rule)? + "*",
        };
        let name = self.name("r");
        self.define(&name, &body)?;
        self.rules.insert(key, name.clone());
        Ok(name)
    }

    /// A lexeme per character: the lexer is greedy, and would lose `get` + `_a` on its way to `get_all`.
    fn literal(&mut self, text: &str) -> Result<String> {
        let characters = text.chars().map(|character| self.terminal(&Terminal::Literal(character.into()).to_string()));
        Ok(characters.collect::<Result<Vec<_>>>()?.join(" "))
    }

    fn sequence(&mut self, mut rules: &[Rule]) -> Result<String> {
        let mut names = Vec::new();
        loop {
            let (name, rest) = match rules {
                [] => return Ok(names.join(" ")),
                // Alone, `.*` would swallow the text that closes it.
                [Rule::Regex(regex), Rule::Literal(close), rest @ ..] if !close.is_empty() => {
                    (self.until(client::regex(regex)?, close)?, rest)
                }
                [rule, rest @ ..] => (self.rule(rule)?, rest),
            };
            names.push(name);
            rules = rest;
        }
    }

    fn until(&mut self, body: Terminal, close: &str) -> Result<String> {
        let name = self.name("r");
        if close.is_empty() {
            self.define(&name, "")?;
        } else {
            self.define(&format!("{name}[lazy]"), &format!("{body} {}", Terminal::Literal(close.into())))?;
        }
        Ok(name)
    }

    fn foreign(&mut self, grammar: &str) -> Result<String> {
        client::lark(grammar)?;
        self.spend(grammar.len())?;
        let name = self.name("g");
        self.foreign.push(GrammarWithLexer { name: Some(name.clone()), ..GrammarWithLexer::from_lark(grammar.into()) });
        Ok(format!("@{name}"))
    }

    fn json(&mut self, schema: &Schema, spacing: Spacing) -> Result<String> {
        let (grammar, start) = schema.grammar();
        let prefix = self.name("j") + "_";
        for (id, alternatives) in grammar.reachable(start) {
            let mut body = Vec::new();
            for symbols in alternatives {
                let symbols = symbols.iter().map(|symbol| self.symbol(symbol, &prefix, spacing));
                body.push(symbols.collect::<Result<Vec<_>>>()?.join(" "));
            }
            self.define(&format!("{prefix}{id}"), &body.join(" | "))?;
        }
        Ok(format!("{prefix}{start}"))
    }

    fn symbol(&mut self, symbol: &Symbol, prefix: &str, spacing: Spacing) -> Result<String> {
        Ok(match symbol {
            Symbol::Rule(id) => format!("{prefix}{id}"),
            Symbol::Terminal(terminal) => self.terminal(terminal)?,
            Symbol::Mark(mark @ (',' | ':')) if spacing == Spacing::Spaced => self.literal(&format!("{mark} "))?,
            Symbol::Mark(mark) => self.literal(&mark.to_string())?,
            Symbol::Multiples(schema) => format!("%json {schema}"),
            Symbol::List { item, max: Some(1), .. } => format!("{prefix}{item}"),
            Symbol::List { item, min, max } => {
                let comma = self.symbol(&Symbol::Mark(','), prefix, spacing)?;
                let max = max.map_or(String::new(), |max| (max - 1).to_string());
                format!("{prefix}{item} ({comma} {prefix}{item}){{{},{max}}}", min - 1)
            }
        })
    }

    fn terminal(&mut self, expression: &str) -> Result<String> {
        if let Some(name) = self.terminals.get(expression) {
            return Ok(name.clone());
        }
        // As a rule, it is one symbol of the grammar however often it is used.
        let (terminal, name) = (self.name("T"), self.name("t"));
        self.define(&terminal, expression)?;
        self.define(&name, &terminal)?;
        self.terminals.insert(expression.into(), name.clone());
        Ok(name)
    }

    fn name(&mut self, kind: &str) -> String {
        self.names += 1;
        format!("{kind}{}", self.names)
    }

    fn define(&mut self, head: &str, body: &str) -> Result<()> {
        self.spend(head.len() + body.len())?;
        self.text.extend([head, ": ", if body.is_empty() { "\"\"" } else { body }, "\n"]);
        Ok(())
    }

    fn spend(&mut self, bytes: usize) -> Result<()> {
        self.bytes += bytes;
        if self.bytes > MAX_BYTES { Err(Error(format!("the grammar is over {MAX_BYTES} bytes"))) } else { Ok(()) }
    }
}
