//! SmolVLM's text model, which is a Llama.

use serde_json::json;

use super::llama;
use crate::loader::Loader;
use crate::{Model, Result};

pub fn load(loader: &mut Loader) -> Result<Box<dyn Model>> {
    loader.rename(&[("^model.text_model.", "model.")])?;
    loader.ignore(&["model.vision_model.", "model.connector."]);
    // Configs leave out what equals transformers' defaults.
    loader.settings.assume(json!({"num_attention_heads": 32}));
    llama::load(loader)
}
