//! Turns a request's attachments into images that are known to decode, and into text.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::{StreamExt, stream};
use moka::sync::Cache;
use tallow_chat::{Attachment, Error, Image, Message, Part, Payload, Request, Result};
use tallow_engine::CacheScope;
use tallow_media::{FileReader, MAX_TEXT_BYTES, decode_image, is_image};
use tallow_web::Fetcher;

use crate::ServedModel;
use crate::shares::{Share, Shares};

const MAX_ATTACHMENTS: usize = 256;
const MAX_FETCHED_BYTES: usize = 32 << 20;
const FETCHES_AT_ONCE: usize = 2;
const MAX_TIME: Duration = Duration::from_secs(60);
/// For one account: the bytes of images in requests that have not ended, and the requests being read at once.
const HELD_BYTES: usize = 256 << 20;
const READERS: usize = 2;
const MEMO_BYTES: u64 = 64 << 20;
const MEMO_LIFETIME: Duration = Duration::from_secs(3600);

pub struct Attachments {
    files: FileReader,
    fetcher: Fetcher,
    held_bytes: Shares,
    readers: Shares,
    /// Clients send the whole conversation again at every turn.
    memo: Cache<(CacheScope, blake3::Hash), Reading>,
}

#[derive(Clone)]
enum Reading {
    Size(usize, usize),
    Text(Arc<str>),
}

#[derive(Default)]
pub struct Leases {
    /// To be kept until the prompt is made, as a small file can hold much text.
    pub _reading: Option<Share>,
    /// To be kept until the request ends.
    pub images: Option<Share>,
}

impl Attachments {
    pub fn new(files: FileReader, fetcher: Fetcher) -> Self {
        let weigh =
            |_: &_, reading: &Reading| 256 + if let Reading::Text(text) = reading { text.len() as u32 } else { 0 };
        let memo = Cache::builder().max_capacity(MEMO_BYTES).weigher(weigh).time_to_idle(MEMO_LIFETIME).build();
        Self { files, fetcher, held_bytes: Shares::new(HELD_BYTES), readers: Shares::new(READERS), memo }
    }

    /// It decodes images in place, so run it where blocking is allowed.
    pub async fn read(&self, scope: CacheScope, model: &ServedModel, request: &mut Request) -> Result<Leases> {
        let parts = request.messages.iter_mut().flat_map(Message::parts_mut);
        let mut parts: Vec<_> = parts.filter(|part| matches!(part, Part::Attachment(_))).collect();
        if parts.is_empty() {
            return Ok(Leases::default());
        }
        if parts.len() > MAX_ATTACHMENTS {
            let count = parts.len();
            return Err(Error::invalid(format!(
                "there are {count} images and files, and the limit is {MAX_ATTACHMENTS}"
            )));
        }
        let (mut urls, mut bytes) = (Vec::new(), parts.iter().map(|part| part.bytes()).sum::<usize>());
        for part in &mut parts {
            let Part::Attachment(attachment) = part else { continue };
            match &mut attachment.payload {
                Payload::File { bytes, .. } if !is_image(bytes) => {}
                _ if !model.sees() => {
                    let (place, id) = (&attachment.place, &model.card.id);
                    return Err(Error::invalid(format!("{place} is an image, and {id} takes no images")));
                }
                Payload::ImageUrl(_) => urls.push(attachment),
                Payload::File { bytes, .. } => attachment.payload = Payload::Image(std::mem::take(bytes)),
                Payload::Image(_) => {}
            }
        }
        bytes += if urls.is_empty() { 0 } else { MAX_FETCHED_BYTES };
        let mut images = self.held_bytes.take(scope, bytes).await?;
        let too_slow = || Error::invalid(format!("the images and files took over {MAX_TIME:?} to fetch or to read"));
        tokio::time::timeout(MAX_TIME, self.fetch(urls)).await.map_err(|_| too_slow())??;

        let reading = self.readers.take(scope, 1).await?;
        let (start, mut text_bytes, mut image_bytes) = (Instant::now(), 0, 0);
        for part in parts {
            if start.elapsed() > MAX_TIME {
                return Err(too_slow());
            }
            if let Part::Attachment(Attachment { place, payload }) = part {
                *part = self.read_one(scope, payload).await.map_err(|error| refusal(place, &error))?;
            }
            *(if let Part::Text(_) = part { &mut text_bytes } else { &mut image_bytes }) += part.bytes();
            if text_bytes > MAX_TEXT_BYTES {
                return Err(Error::invalid(format!("the files hold more than {} MiB of text", MAX_TEXT_BYTES >> 20)));
            }
        }
        images.shrink_to(image_bytes);
        Ok(Leases { _reading: Some(reading), images: Some(images) })
    }

    async fn fetch(&self, attachments: Vec<&mut Attachment>) -> Result<()> {
        let fetch = async |Attachment { place, payload }: &mut Attachment| {
            let Payload::ImageUrl(url) = payload else { return Ok(0) };
            let failed = |error| Error::invalid(format!("{place} can't be fetched: {error}"));
            let bytes = self.fetcher.fetch(url).await.map_err(failed)?;
            let size = bytes.len();
            *payload = Payload::Image(bytes);
            Ok(size)
        };
        let (mut sizes, mut total) = (stream::iter(attachments).map(fetch).buffer_unordered(FETCHES_AT_ONCE), 0);
        while let Some(size) = sizes.next().await.transpose()? {
            total += size;
            if total > MAX_FETCHED_BYTES {
                return Err(Error::invalid(format!(
                    "the images by URL come to more than {} MiB",
                    MAX_FETCHED_BYTES >> 20
                )));
            }
        }
        Ok(())
    }

    async fn read_one(&self, scope: CacheScope, payload: &mut Payload) -> tallow_media::Result<Part> {
        let (bytes, file) = match payload {
            Payload::File { name, charset, bytes } => (std::mem::take(bytes), Some((name.take(), charset.take()))),
            Payload::Image(bytes) => (std::mem::take(bytes), None),
            Payload::ImageUrl(_) => (Vec::new(), None),
        };
        // The same bytes are another thing as a file than as an image, or in another charset.
        let way = format!("{:?}", file.as_ref().map(|(_, charset)| charset));
        let digest = blake3::keyed_hash(blake3::hash(way.as_bytes()).as_bytes(), &bytes);
        let reading = match (self.memo.get(&(scope, digest)), &file) {
            (Some(known), _) => known,
            (None, Some((_, charset))) => Reading::Text(self.files.read(&bytes, charset.as_deref()).await?.into()),
            (None, None) => {
                decode_image(&bytes).map(|image| Reading::Size(image.width() as usize, image.height() as usize))?
            }
        };
        self.memo.insert((scope, digest), reading.clone());
        Ok(match reading {
            Reading::Size(width, height) => {
                Part::Image(Arc::new(Image { bytes, digest: digest.into(), width, height }))
            }
            Reading::Text(text) => {
                let name =
                    file.and_then(|(name, _)| name).map(|name| format!(" name={}", serde_json::Value::from(name)));
                // Otherwise the rest of a file could pass for the user's own words.
                let text = text.trim_end_matches('\n').replace("</file>", r"<\/file>");
                Part::Text(format!("<file{}>\n{text}\n</file>", name.unwrap_or_default()))
            }
        })
    }
}

fn refusal(place: &str, error: &tallow_media::Error) -> Error {
    let message = format!("{place} {error}");
    match error {
        tallow_media::Error::Refused(_) => Error::invalid(message),
        tallow_media::Error::Reader(cause) => {
            tracing::error!("the file reader doesn't run: {cause}");
            Error::internal(message)
        }
    }
}
