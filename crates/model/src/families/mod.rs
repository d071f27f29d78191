//! One file and one line here for each family.

mod deepseek_v4;
mod granite_moe;
mod inkling;
mod kimi;
mod laguna;
mod llama;
mod mistral;
mod qwen;
mod qwen3_5;
mod smollm3;
mod smolvlm;

use serde::Deserialize;

use crate::loader::{Loader, Settings};
use crate::{Error, Model, Result};

pub type Load = fn(&mut Loader) -> Result<Box<dyn Model>>;

/// Each family's `model_type`s.
const FAMILIES: &[(&[&str], Load)] = &[
    (&["deepseek_v4"], deepseek_v4::load),
    (&["granitemoe"], granite_moe::load),
    (&["idefics3"], smolvlm::load),
    (&["inkling_mm_model", "inkling_text"], inkling::load),
    (&["kimi_k3", "kimi_linear"], kimi::load),
    (&["laguna"], laguna::load),
    (&["llama"], llama::load),
    (&["mistral", "ministral"], mistral::load),
    (&["qwen2"], qwen::load_qwen2),
    (&["qwen3"], qwen::load_qwen3),
    (&["qwen3_moe"], qwen::load_qwen3_moe),
    (&["qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"], qwen3_5::load),
    (&["smollm3"], smollm3::load),
];

/// The `model_type`, and how to load it.
pub fn find(settings: &Settings) -> Result<(String, Load)> {
    #[derive(Deserialize)]
    struct Config {
        model_type: String,
    }
    let Config { model_type } = settings.parse()?;
    let Some((_, load)) = FAMILIES.iter().find(|(names, _)| names.contains(&model_type.as_str())) else {
        let names: Vec<_> = FAMILIES.iter().flat_map(|(names, _)| *names).copied().collect();
        return Err(Error::unsupported(format!("model type `{model_type}`"), names.join(", ")));
    };
    Ok((model_type, *load))
}
