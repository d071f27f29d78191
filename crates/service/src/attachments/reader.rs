//! Reads one attachment, and remembers what was costly: clients send the whole conversation again at every turn.

use std::sync::Arc;
use std::time::Duration;

use moka::sync::Cache;
use serde_json::Value;
use tallow_chat::{Image, Part, Payload};
use tallow_engine::CacheScope;
use tallow_media::{FileReader, Result, decode_image, image_size, is_image};

const TEXT_BYTES: u64 = 64 << 20;
const IMAGES: u64 = 1 << 16;
const LIFETIME: Duration = Duration::from_secs(3600);

type Key = (CacheScope, [u8; 32]);

pub struct Reader {
    files: FileReader,
    texts: Cache<Key, Arc<str>>,
    whole_images: Cache<Key, ()>,
}

impl Reader {
    pub fn new(files: FileReader) -> Self {
        let texts = Cache::builder().max_capacity(TEXT_BYTES).weigher(|_, text: &Arc<str>| 256 + text.len() as u32);
        let whole_images = Cache::builder().max_capacity(IMAGES).time_to_idle(LIFETIME).build();
        Self { files, texts: texts.time_to_idle(LIFETIME).build(), whole_images }
    }

    /// Of an image, only the header is read.
    pub async fn read(&self, scope: CacheScope, payload: Payload) -> Result<Part> {
        match payload {
            Payload::File { name, charset, bytes } if !is_image(&bytes) => {
                Ok(Part::Text(enclose(name, &self.text(scope, &bytes, charset.as_deref()).await?)))
            }
            Payload::File { bytes, .. } | Payload::Image(bytes) => image(bytes),
            // It has been fetched by now.
            Payload::ImageUrl(_) => image(Vec::new()),
        }
    }

    /// Whether it has been tried before, and decoded.
    pub fn is_whole(&self, scope: CacheScope, image: &Image) -> bool {
        self.whole_images.get(&(scope, image.digest)).is_some()
    }

    pub fn try_image(&self, scope: CacheScope, image: &Image) -> Result<()> {
        decode_image(&image.bytes).map(|_| self.whole_images.insert((scope, image.digest), ()))
    }

    async fn text(&self, scope: CacheScope, bytes: &[u8], charset: Option<&str>) -> Result<Arc<str>> {
        // The same bytes are another text in another charset.
        let way = blake3::hash(format!("{charset:?}").as_bytes());
        let key = (scope, blake3::keyed_hash(way.as_bytes(), bytes).into());
        if let Some(known) = self.texts.get(&key) {
            return Ok(known);
        }
        let text: Arc<str> = self.files.read(bytes, charset).await?.into();
        self.texts.insert(key, Arc::clone(&text));
        Ok(text)
    }
}

fn image(bytes: Vec<u8>) -> Result<Part> {
    let ([width, height], digest) = (image_size(&bytes)?, blake3::hash(&bytes).into());
    Ok(Part::Image(Arc::new(Image { bytes, digest, width, height })))
}

fn enclose(name: Option<String>, text: &str) -> String {
    let name = name.map(|name| format!(" name={}", Value::from(name))).unwrap_or_default();
    // Otherwise the rest of a file could pass for the user's own words.
    format!("<file{name}>\n{}", text.trim_end_matches('\n')).replace("</file>", r"<\/file>") + "\n</file>"
}
