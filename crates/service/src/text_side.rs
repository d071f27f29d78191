//! What a checkpoint holds beside its weights: tokenizer, template and sampling defaults.

use std::path::Path;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use tallow_chat::{ChatFormat, FormatSource, Sampling, tokenizer_from_tiktoken};
use tallow_model::{read_json, read_text};

use crate::{Card, LoadError};

pub struct TextSide {
    pub format: ChatFormat,
    pub(crate) sampling: Sampling,
}

#[derive(Default, Deserialize)]
struct GenerationConfig {
    eos_token_id: Option<Ids>,
    do_sample: Option<bool>,
    temperature: Option<f64>,
    top_p: Option<f64>,
    top_k: Option<i64>,
    min_p: Option<f64>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ModelConfig {
    model_type: String,
    eos_token_id: Option<Ids>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a token id, or a list of them")]
enum Ids {
    One(u32),
    Many(Vec<u32>),
}

impl TextSide {
    pub fn read(card: &Card, folder: &Path) -> Result<Self, LoadError> {
        let path = folder.join("generation_config.json");
        let GenerationConfig { eos_token_id, do_sample, temperature, top_p, top_k, min_p } = read_if_there(&path)?;
        let temperature = if do_sample == Some(false) { Some(0.0) } else { temperature };
        let sampling = Sampling { temperature, top_p, top_k, min_p, ..Sampling::default() };
        sampling.check(usize::MAX).map_err(|error| LoadError::Settings { path, problem: error.message })?;

        // What is wrong with this file is the model's loader's to say.
        let model: ModelConfig = read_json(&folder.join("config.json")).unwrap_or_default();
        let mut config: Map<String, Value> = read_if_there(&folder.join("tokenizer_config.json"))?;
        if config.get("chat_template").is_none_or(Value::is_null) {
            // Older multimodal checkpoints keep theirs with the processor.
            config.append(&mut read_if_there(&folder.join("chat_template.json"))?);
        }
        let template = folder.join("chat_template.jinja");
        let source = FormatSource {
            tokenizer: read_tokenizer(folder, &config)?,
            config,
            model_type: model.model_type,
            template: template.exists().then(|| read_text(&template)).transpose()?,
            end_tokens: match eos_token_id.or(model.eos_token_id) {
                Some(Ids::One(id)) => vec![id],
                Some(Ids::Many(ids)) => ids,
                None => Vec::new(),
            },
            dialect: card.dialect.clone(),
        };
        let format =
            ChatFormat::new(source).map_err(|problem| LoadError::Settings { path: folder.to_owned(), problem })?;
        Ok(Self { format, sampling })
    }
}

fn read_tokenizer(folder: &Path, config: &Map<String, Value>) -> Result<Value, LoadError> {
    let (json, path) = (folder.join("tokenizer.json"), folder.join("tiktoken.model"));
    if json.exists() || !path.exists() {
        return Ok(read_json(&json)?);
    }
    tokenizer_from_tiktoken(&read_text(&path)?, config).map_err(|problem| LoadError::Settings { path, problem })
}

fn read_if_there<T: DeserializeOwned + Default>(path: &Path) -> tallow_model::Result<T> {
    if path.exists() { read_json(path) } else { Ok(T::default()) }
}
