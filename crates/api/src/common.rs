//! The fields that every format takes, whichever of them its own specification has.

use std::collections::BTreeMap;
use std::convert::identity;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};
use tallow_chat::{Error, Request, Result, Sampling};

use crate::shapes::TextOrList;

#[derive(Deserialize, JsonSchema)]
#[schemars(rename = "CommonFields")]
pub struct Common {
    /// An id or an alias, in any case. Without it, the default model answers.
    pub model: Option<String>,
    pub stream: Option<bool>,
    /// The limit on reasoning and answer together, under any of its three names.
    max_tokens: Option<i64>,
    max_completion_tokens: Option<i64>,
    max_output_tokens: Option<i64>,
    temperature: Option<f64>,
    top_p: Option<f64>,
    top_k: Option<i64>,
    min_p: Option<f64>,
    seed: Option<i128>,
    presence_penalty: Option<f64>,
    frequency_penalty: Option<f64>,
    logit_bias: Option<BTreeMap<String, f64>>,
    logprobs: Option<bool>,
    top_logprobs: Option<i64>,
    stop: Option<TextOrList<String>>,
    ignore_eos: Option<bool>,
    parallel_tool_calls: Option<bool>,
    /// Extra variables for the chat template.
    chat_template_kwargs: Option<Map<String, Value>>,
}

impl Common {
    pub fn into_request(self, least_max_tokens: usize) -> Result<Request> {
        let bias = |(token, bias): (String, f64)| match token.parse() {
            Ok(token) => Ok((token, bias)),
            Err(_) => Err(Error::invalid("the keys of logit_bias must be token ids")),
        };
        let logit_bias: BTreeMap<u32, f64> = self.logit_bias.into_iter().flatten().map(bias).collect::<Result<_>>()?;
        Ok(Request {
            single_call: self.parallel_tool_calls == Some(false),
            max_tokens: positive("max_output_tokens", self.max_output_tokens)?
                .or(positive("max_completion_tokens", self.max_completion_tokens)?)
                .or(at_least(least_max_tokens, "max_tokens", self.max_tokens)?),
            sampling: Sampling {
                temperature: self.temperature,
                top_p: self.top_p,
                top_k: self.top_k,
                min_p: self.min_p,
                seed: self.seed.map(|seed| seed as u64),
                presence_penalty: self.presence_penalty,
                frequency_penalty: self.frequency_penalty,
                logit_bias: logit_bias.into_iter().collect(),
            },
            stop: self.stop.map(|stop| stop.into_list(identity)).unwrap_or_default(),
            ignore_eos: self.ignore_eos == Some(true),
            logprobs: match self.logprobs {
                Some(wanted) => wanted.then_some(self.top_logprobs.unwrap_or(0)),
                None => self.top_logprobs,
            },
            template_arguments: self.chat_template_kwargs.unwrap_or_default(),
            ..Request::default()
        })
    }
}

pub fn positive(field: &str, value: Option<i64>) -> Result<Option<usize>> {
    at_least(1, field, value)
}

fn at_least(least: usize, field: &str, value: Option<i64>) -> Result<Option<usize>> {
    let enough = |value| usize::try_from(value).ok().filter(|&value| value >= least);
    let refusal = |value| Error::invalid(format!("{field} must be at least {least}, not {value}"));
    value.map(|value| enough(value).ok_or_else(|| refusal(value))).transpose()
}
