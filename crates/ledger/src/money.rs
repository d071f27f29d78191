//! Exact amounts of US dollars, and what tokens cost.

use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

const DECIMALS: usize = 9;
const DOLLAR: i64 = 10i64.pow(DECIMALS as u32);

/// Billionths of a dollar. It is written as a decimal string, and read from a string or a number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, JsonSchema)]
#[schemars(with = "String", description = "US dollars, as a decimal with up to nine places")]
pub struct Money(pub(crate) i64);

impl Money {
    /// A billion dollars. A few such amounts can be added without overflow.
    pub const MAX: Self = Self(DOLLAR * DOLLAR);

    pub fn is_negative(self) -> bool {
        self.0 < 0
    }
}

impl std::ops::Add for Money {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl FromStr for Money {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (sign, digits) = text.strip_prefix('-').map_or((1, text), |digits| (-1, digits));
        let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
        let is_decimal = whole.bytes().chain(fraction.bytes()).all(|byte| byte.is_ascii_digit());
        if !is_decimal || whole.len() + fraction.len() == 0 {
            return Err("expected dollars as a plain decimal, such as 12.50".into());
        }
        let fraction = fraction.trim_end_matches('0');
        if fraction.len() > DECIMALS {
            return Err(format!("an amount may have {DECIMALS} decimal places at most"));
        }
        let units = format!("{whole}{fraction:0<DECIMALS$}").parse::<i64>().ok().filter(|&units| units <= Self::MAX.0);
        units.map(|units| Self(sign * units)).ok_or_else(|| format!("an amount may be {} at most", Self::MAX))
    }
}

impl fmt::Display for Money {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (sign, fraction) = (if self.0 < 0 { "-" } else { "" }, format!("{:0DECIMALS$}", (self.0 % DOLLAR).abs()));
        write!(f, "{sign}{}.{:0<2}", (self.0 / DOLLAR).abs(), fraction.trim_end_matches('0'))
    }
}

impl Serialize for Money {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Money {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(untagged, expecting = "expected dollars, as a string or a number")]
        enum Written {
            Text(String),
            Number(f64),
        }
        let text = match Written::deserialize(deserializer)? {
            Written::Text(text) => text,
            // The shortest decimal that reads back as this float, which is the one that was typed.
            Written::Number(number) => number.to_string(),
        };
        text.parse().map_err(serde::de::Error::custom)
    }
}

/// Dollars for a million tokens of each kind.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(try_from = "WrittenPrice")]
#[schemars(!try_from)]
pub struct Price {
    pub input: Money,
    pub cached_input: Money,
    pub output: Money,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct WrittenPrice {
    input: Money,
    cached_input: Option<Money>,
    output: Money,
}

impl TryFrom<WrittenPrice> for Price {
    type Error = &'static str;

    fn try_from(WrittenPrice { input, cached_input, output }: WrittenPrice) -> Result<Self, Self::Error> {
        match cached_input.unwrap_or(input) {
            cached_input if cached_input.min(output).min(input).is_negative() => Err("a price may not be negative"),
            // A reservation assumes that nothing is cached, and must be the most that a request can cost.
            cached_input if cached_input > input => Err("cached_input may not cost more than input"),
            cached_input => Ok(Self { input, cached_input, output }),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, JsonSchema)]
pub struct Tokens {
    pub prompt_tokens: i64,
    /// Of the prompt tokens.
    pub cached_tokens: i64,
    pub completion_tokens: i64,
}

impl Price {
    /// Rounded up to a whole unit.
    pub fn of(&self, Tokens { prompt_tokens, cached_tokens, completion_tokens }: Tokens) -> Money {
        let parts = [
            (self.input, prompt_tokens - cached_tokens),
            (self.cached_input, cached_tokens),
            (self.output, completion_tokens),
        ];
        let millionths: u128 =
            parts.iter().map(|&(price, tokens)| price.0.max(0) as u128 * tokens.max(0) as u128).sum();
        Money(i64::try_from(millionths.div_ceil(1_000_000)).unwrap_or(i64::MAX))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn amounts_are_read_exactly_or_not_at_all() {
        for (text, written) in
            [("5", "5.00"), (".5", "0.50"), ("-0.000000001", "-0.000000001"), ("1.1230000000", "1.123")]
        {
            assert_eq!(text.parse::<Money>().unwrap().to_string(), written);
        }
        for text in
            ["", ".", "1,50", "$1", "1e3", "--1", "+1", "NaN", "0.0000000001", "1000000000.01", "99999999999999999999"]
        {
            assert!(text.parse::<Money>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_cost_has_three_prices_and_rounds_up() {
        let [input, cached_input, output] = ["3", "0.0003", "15"].map(|price| price.parse().unwrap());
        let cost = Price { input, cached_input, output }.of(Tokens {
            prompt_tokens: 101,
            cached_tokens: 1,
            completion_tokens: 10,
        });
        assert_eq!(cost.to_string(), "0.000450001");
    }
}
