//! Mistral: Llama, with a sliding window unless that is null, in every layer or in those that it lists.

use super::llama;
use crate::layers::{AttentionSpec, Blocks, LayerType, Size};
use crate::loader::Loader;
use crate::{Model, Result};

pub fn load(loader: &mut Loader) -> Result<Box<dyn Model>> {
    loader.settings.assume_unless_null("sliding_window", 4096);
    let (config, window) = (loader.settings.parse()?, loader.settings.parse_first(&["sliding_window"])?);
    let attention = AttentionSpec::read(loader, &config)?;
    Blocks::model(loader, &config, |loader, index, layer| {
        let slides = !LayerType::Full.is_listed(loader, index)?.unwrap_or(false);
        llama::block(
            loader,
            layer,
            &config,
            &AttentionSpec { window: window.filter(|_| slides).map(Size::get), ..attention.clone() },
        )
    })
}
