//! What a model's name on the command line means: a card, a folder, a catalog id or a hub id.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use tallow_service::Card;

use crate::catalog;
use crate::config::path_from;
use crate::hub::Repository;

const NO_GGUF: &str =
    "tallow reads safetensors, and not GGUF: name the model that it was made from, with --quantize w4";

#[derive(PartialEq)]
pub enum Source {
    Folder(PathBuf),
    Hub(Repository),
    /// The model whose weights a profile runs on, and where that is if its name is a path.
    Base {
        name: String,
        path: PathBuf,
    },
}

pub fn resolve(name: &str) -> Result<(Card, Source)> {
    let path = Path::new(name);
    if path.is_dir() {
        // A path such as `.` has a name only once it is resolved.
        let named = if path.file_name().is_some() { path.to_owned() } else { path.canonicalize()? };
        let id = named.file_name().map_or(name.into(), |id| id.to_string_lossy());
        return Ok((Card { id: id.into(), source: name.into(), ..Card::default() }, folder(path)?));
    }
    ensure!(!name.ends_with(".gguf"), "{name}: {NO_GGUF}");
    if path.is_file() || name.ends_with(".toml") {
        return from_card_file(path);
    }
    let (id, own_source) = name.split_once('=').map_or((name, None), |(id, source)| (id, Some(source)));
    if let Some(card) = catalog::CARDS.iter().find(|card| card.answers_to(id)) {
        ensure!(
            own_source.is_none() || !card.is_profile(),
            "{} is a profile: copy its card to give it another base",
            card.id
        );
        let card = Card { source: own_source.unwrap_or(&card.source).into(), ..card.clone() };
        ensure!(
            card.is_profile() || !card.source.is_empty(),
            "{0} has no public copy: name yours, as in {0}=FOLDER or {0}=org/name",
            card.id
        );
        return locate(card, Path::new(""));
    }
    let repository = Repository::parse(name).with_context(|| unknown(name))?;
    Ok((Card { id: repository.id(), source: name.into(), ..Card::default() }, Source::Hub(repository)))
}

/// What is served when no model is named. It goes by its hub id.
pub fn default_model() -> Result<(Card, Source)> {
    let card = catalog::CARDS.iter().find(|card| card.id == "smollm3-3b").context("the catalog has no default")?;
    locate(Card { id: card.source.clone(), ..card.clone() }, Path::new(""))
}

/// Resolves every name, and adds the base of each profile if it is not among them.
pub fn resolve_all(names: &[String]) -> Result<Vec<(Card, Source)>> {
    let mut all = names.iter().map(|name| resolve(name)).collect::<Result<Vec<_>>>()?;
    for profile in 0..all.len() {
        let (Card { id, .. }, Source::Base { name, path }) = &all[profile] else { continue };
        let (id, listed) = (id.clone(), all.iter().find(|(card, _)| card.answers_to(name)));
        let base = match listed {
            Some((card, _)) => card.clone(),
            None => {
                let name = if path.exists() { path.to_string_lossy() } else { name.into() };
                let (card, source) = resolve(&name).with_context(|| format!("the base of {id}"))?;
                if !all.iter().any(|other| other.0.id == card.id && other.1 == source) {
                    all.push((card.clone(), source));
                }
                card
            }
        };
        ensure!(!base.is_profile(), "the base of {id} is {}, which is a profile itself", base.id);
        all[profile].0.base = Some(base.id);
    }
    for (index, (card, _)) in all.iter().enumerate() {
        if let Some(taken) = card.names().find(|name| all[..index].iter().any(|(other, _)| other.answers_to(name))) {
            bail!("two models are named `{taken}`: give one of them a card with another id");
        }
    }
    Ok(all)
}

fn unknown(name: &str) -> String {
    let on_hub = name.split_once(".co/").and_then(|(_, path)| Repository::parse(path.trim_end_matches('/')));
    let suggestion = on_hub.map_or_else(|| catalog::suggestion(name), |model| format!("Did you mean {model}? "));
    let ids = catalog::ready_ids();
    format!(
        "`{name}` is not a folder, a card, a hub id (org/name) or a catalog id. {suggestion}These are ready to serve: {ids}"
    )
}

fn from_card_file(path: &Path) -> Result<(Card, Source)> {
    if path.extension().is_some_and(|extension| !extension.eq_ignore_ascii_case("toml")) {
        bail!("{} is not a model card, which is a .toml file; to serve a checkpoint, name its folder", path.display());
    }
    let read = |text: String| {
        let card = Card::parse(&text)?;
        ensure!(card.is_profile() || !card.source.is_empty(), "it needs a source, or as a profile a base");
        locate(card, &path.with_file_name(""))
    };
    read(tallow_model::read_text(path)?).with_context(|| format!("the model card {}", path.display()))
}

/// A relative path starts from `beside`.
fn locate(mut card: Card, beside: &Path) -> Result<(Card, Source)> {
    if let Some(name) = card.base.clone() {
        return Ok((card, Source::Base { path: path_from(beside, &name), name }));
    }
    if let Some(draft) = &mut card.draft
        && let Source::Folder(folder) = weights(draft, beside).context("its draft")?
    {
        *draft = folder.to_string_lossy().into();
    }
    weights(&card.source, beside).map(|source| (card, source))
}

pub fn weights(source: &str, beside: &Path) -> Result<Source> {
    let path = path_from(beside, source);
    if !source.is_empty() && path.is_dir() {
        return folder(&path);
    }
    Repository::parse(source)
        .map(Source::Hub)
        .with_context(|| format!("the source `{source}` is neither a folder nor a hub id"))
}

fn folder(path: &Path) -> Result<Source> {
    let check = || {
        let names = path.read_dir()?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()));
        check_contents(&names.collect::<Result<Vec<_>>>()?)?;
        anyhow::Ok(path.canonicalize()?)
    };
    check().map(Source::Folder).with_context(|| path.display().to_string())
}

/// Says what a folder or a repository with these files is, if it is no checkpoint.
pub fn check_contents(names: &[impl AsRef<str>]) -> Result<()> {
    let has = |ending| names.iter().any(|name| name.as_ref().ends_with(ending));
    let has_config = names.iter().any(|name| name.as_ref() == "config.json");
    match has(".safetensors") || has(".safetensors.index.json") {
        true if has_config => Ok(()),
        true if has("adapter_config.json") => bail!("it is a LoRA adapter: merge it into its base model first"),
        true => bail!("it has no config.json"),
        false if has(".gguf") => bail!(NO_GGUF),
        false if has(".bin") || has(".pth") => bail!("its weights are in PyTorch's format: save them as safetensors"),
        false => bail!("it has no .safetensors file: name the folder that has the weights and config.json"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_catalog_id_leads_to_the_hub_or_to_a_base() {
        assert!(!catalog::CARDS.is_empty());
        for card in catalog::CARDS.iter() {
            let name =
                card.id.to_uppercase() + if card.source.is_empty() && !card.is_profile() { "=org/name" } else { "" };
            assert!(matches!(resolve(&name), Ok((found, Source::Hub(_) | Source::Base { .. })) if found.id == card.id));
        }
    }
}
