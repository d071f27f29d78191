//! Reads the text of a `pattern`: ECMA 262, with the liberties that browsers and Python allow.

use std::borrow::Cow;
use std::sync::LazyLock;

use regex::{Captures, Regex};
use regex_syntax::hir::{Class, Hir, HirKind};
use serde_json::{Value, json};

const MAX_BYTES: usize = 8192;
/// The regex crate gives up at about this size.
const MAX_SIZE: usize = 200_000;

/// A class, an escape, a count or a lone brace.
static PIECE: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?s)\[(?:\\.|[^\]\\])*\]|\\[pPux]\{[^}]*\}|\\.|\{(?:\d+(?:,\d*)?\}|,\d+\})?")
        .expect("a constant regex")
});
/// In a class: a shorthand with any dashes beside it, or another escape.
static MEMBER: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"(?s)(-?)(\\[dDsSwW])(-?)|\\.").expect("a constant regex"));
/// What opens a lookaround or an atomic group; a backreference; or a class or an escape, which holds neither.
static BACKTRACKING: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?s)(\(\?(?:<?[=!]|>))|(\\(?:[1-9]\d*|k<[^>]*>))|\[(?:\\.|[^\]\\])*\]|\\.").expect("a constant regex")
});

/// The pattern in a form that the final check reads, and about what its automaton will cost there.
pub fn read(pattern: &str) -> Result<(Cow<'_, str>, usize), String> {
    if pattern.len() > MAX_BYTES {
        return Err(format!("the pattern is over {MAX_BYTES} bytes"));
    }
    // Rust would take these for word boundaries.
    let is_misread = pattern.contains(r"\<") || pattern.contains(r"\>");
    if !is_misread && let Some(size) = size(pattern) {
        return Ok((pattern.into(), size));
    }
    let repaired = repair(pattern);
    let size =
        size(&repaired).ok_or_else(|| format!("{} is not a valid regex, or is too large", Value::from(pattern)))?;
    Ok((repaired, size))
}

/// None if it is not valid, or has lookaround or a backreference.
pub fn parse(pattern: &str) -> Option<Hir> {
    regex_syntax::parse(&jsonschema_regex::to_rust_regex(pattern).ok()?).ok()
}

pub fn find_outside_groups(pattern: &str, wanted: char) -> Option<usize> {
    let (mut depth, mut in_class, mut characters) = (0, false, pattern.char_indices());
    loop {
        match characters.next()? {
            (_, '\\') => _ = characters.next(),
            (_, bracket @ ('[' | ']')) => in_class = bracket == '[',
            _ if in_class => {}
            (index, character) if character == wanted && depth == 0 => return Some(index),
            (_, '(') => depth += 1,
            (_, ')') => depth -= 1,
            _ => {}
        }
    }
}

fn repair(pattern: &str) -> Cow<'_, str> {
    let member = |found: &Captures| match found.get(2) {
        Some(shorthand) => [&found[1], shorthand.as_str(), &found[3]].concat().replace('-', r"\-"),
        None => without_needless_escape(&found[0]).into(),
    };
    PIECE.replace_all(pattern, |found: &Captures| match &found[0] {
        "{" => r"\{".into(),
        r"\Z" => "$".into(),
        count if count.starts_with("{,") => count.replace('{', "{0"),
        class if class.starts_with('[') => MEMBER.replace_all(class, member).into_owned(),
        other => without_needless_escape(other).into(),
    })
}

fn without_needless_escape(piece: &str) -> &str {
    piece.strip_prefix('\\').filter(|rest| !rest.is_ascii() || ["<", ">"].contains(rest)).unwrap_or(piece)
}

fn size(pattern: &str) -> Option<usize> {
    if let Some(hir) = parse(pattern) {
        return Some(256 + 16 * pattern.len() + unrolled(&hir));
    }
    // Each stretch between lookarounds and backreferences becomes an automaton, and nothing else limits their sum.
    let mut stretches = 1;
    let regular = BACKTRACKING.replace_all(pattern, |found: &Captures| {
        stretches += found.iter().skip(1).flatten().count();
        if found.get(1).is_some() { "(?:" } else { found.get(2).map_or(&found[0], |_| "a") }.to_owned()
    });
    let unrolled = Some(unrolled(&parse(&regular)?)).filter(|&size| size < MAX_SIZE)?;
    let is_valid = jsonschema::validator_for(&json!({"pattern": pattern})).is_ok();
    is_valid.then_some(512 * stretches + 16 * pattern.len() + unrolled)
}

fn unrolled(hir: &Hir) -> usize {
    let parts: usize = hir.kind().subs().iter().map(unrolled).sum();
    let size = match hir.kind() {
        HirKind::Repetition(repetition) => parts * repetition.max.unwrap_or(repetition.min).max(1) as usize,
        HirKind::Class(Class::Unicode(class)) => class.ranges().len(),
        HirKind::Literal(literal) => literal.0.len(),
        _ => parts,
    };
    size.min(MAX_SIZE)
}
