//! What the server turns to beyond itself: a process that parses files, hosts of images, and a search provider.

use std::net::IpAddr;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use tallow_service::{Fetcher, FileReader, Searcher, Service};
use tallow_web::{IpNet, Provider, Url};

#[derive(clap::Args)]
#[group(id = "outside")]
pub struct Options {
    /// Networks that images may be fetched from although they are not public, as in 10.1.0.0/16
    #[arg(long, value_name = "NETWORK", value_delimiter = ',', value_parser = network)]
    image_networks: Vec<IpNet>,
    /// Offer web search, through the SearXNG at this address
    #[arg(long, value_name = "URL", value_parser = web_address, hide_env_values = true, hide_default_value = true)]
    searxng_url: Option<Url>,
    /// Offer web search, through Brave's API with this key. Other users can see a flag, so prefer the variable or a file
    #[arg(long, value_name = "KEY", hide_env_values = true, hide_default_value = true)]
    brave_key: Option<String>,
    /// Where Brave's API is
    #[arg(long, value_name = "URL", default_value = Provider::BRAVE_URL, value_parser = web_address)]
    brave_url: Url,
}

impl Options {
    pub fn equip(self, service: Service) -> Result<Service> {
        let provider = match (self.searxng_url, self.brave_key) {
            (Some(_), Some(_)) => bail!("give --searxng-url or --brave-key, and not both"),
            (Some(url), None) => Some(Provider::Searxng { url }),
            (None, Some(key)) if key.trim().is_empty() => bail!("--brave-key is empty"),
            (None, Some(key)) => Some(Provider::Brave { url: self.brave_url, key: key.trim().into() }),
            (None, None) => None,
        };
        let searcher = provider.map(Searcher::new).transpose().context("can't set up web search")?;
        let (files, images) = (FileReader::new(own_program()?), Fetcher::new(&self.image_networks));
        Ok(service.with_attachments(files, images).with_search(searcher))
    }
}

/// On Linux, this very binary, even after an upgrade has replaced its file.
fn own_program() -> std::io::Result<PathBuf> {
    if cfg!(target_os = "linux") { Ok("/proc/self/exe".into()) } else { std::env::current_exe() }
}

fn network(text: &str) -> Result<IpNet> {
    text.parse()
        .or(text.parse::<IpAddr>().map(IpNet::from))
        .context("expected an address, or a network such as 10.1.0.0/16")
}

fn web_address(text: &str) -> Result<Url> {
    let url = Url::parse(text)?;
    ensure!(
        ["http", "https"].contains(&url.scheme()) && url.query().is_none(),
        "expected http:// or https://, and no query"
    );
    Ok(url)
}
