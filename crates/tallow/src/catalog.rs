//! The model cards that are built into the binary.

use std::sync::LazyLock;

use include_dir::{Dir, include_dir};
use tallow_service::Card;

static FILES: Dir = include_dir!("$CARGO_MANIFEST_DIR/../../models");
/// On the Jaro-Winkler scale, where 1 is equal.
const NEAR: f64 = 0.85;

pub static CARDS: LazyLock<Vec<Card>> = LazyLock::new(|| {
    let parse = |text| Card::parse(text).expect("the built-in cards are valid");
    FILES.files().filter_map(|file| file.contents_utf8()).map(parse).collect()
});

/// The ids of the models that can be served as they are.
pub fn ready_ids() -> String {
    CARDS.iter().filter(|card| !card.source.is_empty()).map(|card| card.id.as_str()).collect::<Vec<_>>().join(", ")
}

/// A sentence that offers the id or hub id nearest to `name`, with a space after it, or nothing.
pub fn suggestion(name: &str) -> String {
    // An owner's name is much of a hub id, and says little of which model was meant.
    let model = |name: &str| name.trim_end_matches('/').rsplit('/').next().unwrap_or_default().to_lowercase();
    let known = CARDS.iter().map(|card| if name.contains('/') { &card.source } else { &card.id });
    let scored = known.map(|known| (strsim::jaro_winkler(&model(name), &model(known)), known));
    let nearest = scored.filter(|&(likeness, _)| likeness >= NEAR).max_by(|a, b| a.0.total_cmp(&b.0));
    nearest.filter(|&(_, known)| known != name).map_or_else(String::new, |(_, known)| format!("Did you mean {known}? "))
}
