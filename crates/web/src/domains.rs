//! The sites that a search may and may not draw on.

use reqwest::Url;

const MAX_DOMAINS: usize = 100;
const MAX_DOMAIN_BYTES: usize = 512;

pub struct Domains {
    /// Any, if it is empty.
    allowed: Vec<Site>,
    blocked: Vec<Site>,
}

/// A host with its subdomains, and a path with all below it.
struct Site {
    /// Starts with a dot.
    host: String,
    /// Ends with a slash. One `*` in it stands for anything.
    path: String,
}

impl Domains {
    /// An entry that could match nothing is an error, as it would block nothing.
    pub fn new(allowed: &[String], blocked: &[String]) -> Result<Self, String> {
        let parse = |list: &[String]| match list.len() {
            ..=MAX_DOMAINS => list.iter().map(|domain| Site::parse(domain)).collect::<Result<Vec<_>, _>>(),
            _ => Err(format!("web search may allow or block at most {MAX_DOMAINS} domains")),
        };
        Ok(Self { allowed: parse(allowed)?, blocked: parse(blocked)? })
    }

    /// What asks an engine for the allowed sites, at the end of a query.
    pub(crate) fn operators(&self) -> String {
        let operator = |Site { host, path }: &Site| {
            let path = path.split('*').next().unwrap_or_default();
            format!(" site:{}{}", &host[1..], path.trim_end_matches('/'))
        };
        self.allowed.iter().map(operator).collect::<Vec<_>>().join(" OR")
    }

    pub(crate) fn admit(&self, url: &Url) -> bool {
        let page = Site::of(url);
        let covers = |site: &Site| {
            let (start, rest) = site.path.split_once('*').unwrap_or((&site.path, ""));
            page.host.ends_with(&site.host) && page.path.strip_prefix(start).is_some_and(|own| own.contains(rest))
        };
        (self.allowed.is_empty() || self.allowed.iter().any(covers)) && !self.blocked.iter().any(covers)
    }
}

impl Site {
    fn of(url: &Url) -> Self {
        let host = format!(".{}", url.host_str().unwrap_or_default().trim_matches('.'));
        Self { host, path: format!("{}/", url.path().trim_end_matches('/')) }
    }

    fn parse(domain: &str) -> Result<Self, String> {
        if domain.len() > MAX_DOMAIN_BYTES {
            return Err(format!("a domain for web search may have at most {MAX_DOMAIN_BYTES} bytes"));
        }
        let bare = domain.trim().rsplit("://").next().unwrap_or_default().trim_start_matches("*.");
        let bare = bare.strip_suffix("/*").unwrap_or(bare);
        let site = Url::parse(&format!("http://{bare}")).ok().map(|url| Self::of(&url));
        let site = site.filter(|site| !site.host.contains(['*', ',']) && site.path.matches('*').count() < 2);
        site.ok_or_else(|| format!("`{domain}` is not a domain, such as example.com/news"))
    }
}
