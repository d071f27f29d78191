//! What a model's name on the command line means: a card, a folder, a catalog id or a hub id.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use include_dir::{Dir, include_dir};
use tallow_service::Card;

use crate::config::path_from;
use crate::hub::Repository;

static CATALOG: Dir = include_dir!("$CARGO_MANIFEST_DIR/../../models");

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
        return Ok((
            Card { id: id.into(), source: name.into(), ..Card::default() },
            Source::Folder(path.canonicalize()?),
        ));
    }
    if path.is_file() || name.ends_with(".toml") {
        return from_card_file(path).with_context(|| format!("the model card {name}"));
    }
    let catalog = catalog()?;
    let (id, own_source) = name.split_once('=').map_or((name, None), |(id, source)| (id, Some(source)));
    if let Some(card) = catalog.iter().find(|card| card.answers_to(id)) {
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
    let Some(repository) = Repository::parse(name) else {
        let ids: Vec<_> = catalog.iter().map(|card| card.id.as_str()).collect();
        bail!("`{name}` is not a folder, a card, a hub id (org/name) or one of the catalog's: {}", ids.join(", "));
    };
    Ok((Card { id: repository.id(), source: name.into(), ..Card::default() }, Source::Hub(repository)))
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

fn from_card_file(path: &Path) -> Result<(Card, Source)> {
    if path.extension().is_some_and(|extension| !extension.eq_ignore_ascii_case("toml")) {
        bail!("it is not a .toml file; to serve a checkpoint, name its folder");
    }
    let card = Card::parse(&std::fs::read_to_string(path)?)?;
    ensure!(card.is_profile() || !card.source.is_empty(), "it needs a source, or as a profile a base");
    locate(card, &path.with_file_name(""))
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
    let folder = path_from(beside, source);
    if !source.is_empty() && folder.is_dir() {
        return Ok(Source::Folder(folder.canonicalize()?));
    }
    Repository::parse(source)
        .map(Source::Hub)
        .with_context(|| format!("the source `{source}` is neither a folder nor a hub id"))
}

fn catalog() -> Result<Vec<Card>> {
    CATALOG.files().map(|file| Ok(Card::parse(str::from_utf8(file.contents())?)?)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_catalog_id_leads_to_the_hub_or_to_a_base() {
        let cards = catalog().unwrap();
        assert!(!cards.is_empty());
        for card in cards {
            let name =
                card.id.to_uppercase() + if card.source.is_empty() && !card.is_profile() { "=org/name" } else { "" };
            assert!(matches!(resolve(&name), Ok((found, Source::Hub(_) | Source::Base { .. })) if found.id == card.id));
        }
    }
}
