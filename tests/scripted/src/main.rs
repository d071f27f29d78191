//! `tallow-scripted CARD...` serves each card's tokenizer and template with an [`Actor`] in place of weights.
//! Everything else, from the routes to the sampler, is the real thing.

mod actor;

use std::path::Path;
use std::sync::Arc;

use actor::Actor;
use anyhow::Context;
use tallow_kernels::Device;
use tallow_service::{Card, Fetcher, FileReader, Ledger, Limits, Loaded, Searcher, ServedModel, Service};
use tallow_web::Provider;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    tracing_subscriber::fmt().with_env_filter("tallow=info").with_ansi(false).init();
    let (backend, mut models) = (Device::default().open(1)?, Vec::new());
    for path in std::env::args().skip(1) {
        // A draft would reach a pause or a breakdown before its time.
        let card = Card { draft_tokens: Some(0), ..Card::parse(&std::fs::read_to_string(path)?)? };
        if let Some(base) = &card.base {
            let base =
                models.iter().find(|model: &&ServedModel| model.card.answers_to(base)).context("no such base")?;
            models.push(base.with_card(card));
            continue;
        }
        let text = tallow_service::TextSide::read(&card, Path::new(&card.source))?;
        let actor = Box::new(Actor::new(Arc::clone(&text.format.vocabulary)));
        models.push(Loaded::around(actor, card, text, Arc::clone(&backend))?.serve(actor::CACHE_TOKENS)?);
    }
    let ledger = Ledger::open(std::env::var("TALLOW_DATA_DIR")?.as_ref()).await?;
    let files = FileReader::new(std::env::current_exe()?.with_file_name("tallow"));
    let searxng = std::env::var("TALLOW_SEARXNG_URL").ok().map(|url| url.parse()).transpose()?;
    let searcher = searxng.map(|url| Searcher::new(Provider::Searxng { url })).transpose()?;
    let service = Service::new(ledger, Some(&std::env::var("TALLOW_API_KEY")?), Limits::default());
    let service = Arc::new(service.with_attachments(files, Fetcher::new(&[])).with_search(searcher));
    service.open(models);
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    println!("Listening on http://{}.", listener.local_addr()?);
    Ok(axum::serve(listener, tallow_server::router(service)).await?)
}
