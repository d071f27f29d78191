//! Numbers: a range is a regular language over decimal digits.

use serde_json::Value;

use super::cases::Case;
use super::grammar::Symbol;
use super::lower::Lowering;
use super::multiples;
use super::types::Types;
use crate::Result;
use crate::terminal::Terminal;

/// So that a number can't run on, and an integer fits 64 bits. A minus sign takes the place of one.
const MAX_WHOLE_DIGITS: usize = 19;
pub const MAX_FRACTION_DIGITS: usize = 20;
/// Above every number that has two digits of exponent.
const OUT_OF_REACH: f64 = 1e120;

/// A bound, and whether it is itself allowed.
type Bound<'a> = (&'a Value, bool);

pub fn fits(case: &Case, number: f64) -> bool {
    let (lower, upper) = bounds(case);
    let is_within = |(bound, inclusive): Bound, sign: f64| {
        sign * number > sign * float(bound) || inclusive && number == float(bound)
    };
    let is_multiple = |step| {
        let times = number / float(step);
        (times - times.round()).abs() <= 1e-9 * times.abs().max(1.0)
    };
    lower.is_none_or(|lower| is_within(lower, 1.0))
        && upper.is_none_or(|upper| is_within(upper, -1.0))
        && case.all("multipleOf").all(is_multiple)
}

impl Lowering<'_> {
    /// None if no number fits.
    pub fn number(&mut self, case: &Case, types: Types) -> Result<Option<Symbol>> {
        let is_integer = !types.intersects(Types::FRACTION);
        let fractions = multiples::fractions(case);
        if let Some(schema) = multiples::schema(case, is_integer).filter(|_| fractions.is_none()) {
            self.spend(500)?;
            if let Some(is_satisfiable) = multiples::is_satisfiable(&schema) {
                return Ok(is_satisfiable.then(|| Symbol::Multiples(schema.to_string())));
            }
        }
        let (lower, upper) = bounds(case);
        let lower = lower.filter(|lower| float(lower.0) > -OUT_OF_REACH);
        let upper = upper.filter(|upper| float(upper.0) < OUT_OF_REACH);
        let values = || lower.iter().chain(&upper).map(|bound| float(bound.0));
        if values().any(|bound| bound.abs() >= OUT_OF_REACH) {
            return Ok(None);
        }
        // More digits only where the range lies beyond them.
        let nearest = lower.map_or(0.0, |lower| float(lower.0)).max(upper.map_or(0.0, |upper| -float(upper.0)));
        let digits = MAX_WHOLE_DIGITS.max(format!("{:.0}", nearest.max(0.0)).len() + 2);
        let mut syntax = format!("(?:-?(?:0|[1-9][0-9]{{0,{}}})|[1-9][0-9]{{{}}})", digits - 2, digits - 1);
        if let Some(fractions) = fractions.filter(|_| !is_integer) {
            syntax += &format!(r"(?:\.(?:{fractions}))?");
        } else if !is_integer {
            syntax += &format!(r"(?:\.[0-9]{{1,{MAX_FRACTION_DIGITS}}})?");
            // Digits alone say on which side of zero a number is, but of no other bound.
            syntax += if values().all(|bound| bound == 0.0) { "(?:[eE][+-]?[0-9]{1,2})?" } else { "" };
        }
        let mut number = Terminal::Regex(syntax);
        if let Some(multiples) = multiples::of_large_step(case) {
            number = number.and(multiples);
        }
        if lower.is_none() && upper.is_none() {
            return Ok(Some(number.into()));
        }
        number = number.except(Terminal::regex("-[0.]+(?:[eE].*)?"));
        if let Some((bound, inclusive)) = lower {
            number = number.and(above(bound, inclusive));
        }
        if let Some((bound, inclusive)) = upper {
            number = number.except(above(bound, !inclusive));
        }
        Ok((self.is_empty(&number)? != Some(true)).then(|| number.into()))
    }
}

pub fn float(number: &Value) -> f64 {
    number.as_f64().unwrap_or_default()
}

pub fn bounds<'a>(case: &Case<'a>) -> (Option<Bound<'a>>, Option<Bound<'a>>) {
    let tightest = |inclusive, exclusive, sign: f64| {
        let all = case.all(inclusive).map(|bound| (bound, true)).chain(case.all(exclusive).map(|bound| (bound, false)));
        all.max_by(|a, b| (sign * float(a.0)).total_cmp(&(sign * float(b.0))))
    };
    (tightest("minimum", "exclusiveMinimum", 1.0), tightest("maximum", "exclusiveMaximum", -1.0))
}

/// Among well-formed numbers other than -0, those above `bound`.
fn above(bound: &Value, or_equal: bool) -> Terminal {
    // A float's `Display` has no exponent, and an integer's is exact.
    let text = if bound.is_f64() { float(bound).to_string() } else { bound.to_string() };
    match text.strip_prefix('-') {
        None => larger(&text, or_equal),
        Some(magnitude) => {
            let further = Terminal::Concat(vec![Terminal::Literal("-".into()), larger(magnitude, !or_equal)]);
            Terminal::Not(Box::new(further))
        }
    }
}

/// Among well-formed numbers without a sign, those above `bound`.
fn larger(bound: &str, or_equal: bool) -> Terminal {
    if bound == "0" {
        return Terminal::regex(if or_equal { "[0-9].*" } else { "[0.]*[1-9].*" });
    }
    let (whole, fraction) = bound.split_once('.').unwrap_or((bound, ""));
    // No number is written with more digits than these, so none can equal a bound that has more.
    let (fraction, or_equal) =
        fraction.get(..=MAX_FRACTION_DIGITS).map_or((fraction, or_equal), |cut| (&cut[..MAX_FRACTION_DIGITS], false));
    // A number is larger if it is longer, or at the first digit that differs.
    let mut ways = vec![format!(r"[0-9]{{{},}}(?:\..*)?", whole.len() + 1)];
    for (i, digit) in whole.bytes().enumerate().filter(|&(_, digit)| digit < b'9') {
        ways.push(format!(r"{}[{}-9][0-9]{{{}}}(?:\..*)?", &whole[..i], char::from(digit + 1), whole.len() - i - 1));
    }
    for (i, digit) in fraction.bytes().enumerate().filter(|&(_, digit)| digit < b'9') {
        ways.push(format!(r"{whole}\.{}[{}-9].*", &fraction[..i], char::from(digit + 1)));
    }
    ways.push(match (or_equal, fraction) {
        (true, "") => format!(r"{whole}(?:\..*)?"),
        (true, _) => format!(r"{whole}\.{fraction}.*"),
        (false, _) => format!(r"{whole}\.{fraction}0*[1-9].*"),
    });
    Terminal::Regex(ways.join("|"))
}
