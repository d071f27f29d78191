//! Turns a request's attachments into images and text, within limits on their number, size and time.

mod clock;
mod reader;

use std::sync::Arc;
use std::time::Duration;

use clock::Clock;
use futures::{StreamExt, stream};
use reader::Reader;
use tallow_chat::{Attachment, Error, Image, Message, Part, Payload, Request, Result, at_most};
use tallow_engine::CacheScope;
use tallow_media::{FileReader, MAX_TEXT_BYTES, is_image};
use tallow_web::Fetcher;

use crate::{ServedModel, Share, Shares};

const MAX_ATTACHMENTS: usize = 256;
const MAX_FETCHED_BYTES: usize = 32 << 20;
const FETCHES_AT_ONCE: usize = 2;
/// For all of a request's attachments, with any wait for its turn.
const MAX_TIME: Duration = Duration::from_secs(60);
/// For one account: the bytes of images in requests that have not ended, and the requests being read at once.
const HELD_BYTES: usize = 256 << 20;
const READERS: usize = 2;
const ACCOUNTS_TO_FILL: usize = 4;

pub struct Attachments {
    reader: Reader,
    fetcher: Fetcher,
    held_bytes: Shares<CacheScope>,
    readers: Shares<CacheScope>,
    time_limit: Duration,
}

/// A request's turn at reading. Keep it until the prompt is made, as a small file can hold much text.
pub struct Lease {
    _turn: Share,
    /// To be kept until the request ends.
    pub held_bytes: Share,
    /// By their places in the request. Only their headers have been read.
    images: Vec<(String, Arc<Image>)>,
    clock: Clock,
}

/// What can be refused without reading anything.
pub fn check(model: &ServedModel, request: &Request) -> Result<()> {
    at_most("images and files", request.attachments().count(), MAX_ATTACHMENTS)?;
    let is_picture = |one: &&Attachment| !matches!(&one.payload, Payload::File { bytes, .. } if !is_image(bytes));
    match request.attachments().find(is_picture).filter(|_| !model.sees()) {
        Some(Attachment { place, .. }) => {
            Err(Error::invalid(format!("{place} is an image, and {} takes no images", model.card.id)))
        }
        None => Ok(()),
    }
}

impl Attachments {
    pub fn new(files: FileReader, fetcher: Fetcher) -> Self {
        let [held_bytes, readers] = [HELD_BYTES, READERS].map(|each| Shares::new(each, each * ACCOUNTS_TO_FILL));
        Self { reader: Reader::new(files), fetcher, held_bytes, readers, time_limit: MAX_TIME }
    }

    /// Reads enough to make the prompt. `None` if there is nothing to read. Run it where blocking is allowed.
    pub async fn read(&self, scope: CacheScope, request: &mut Request) -> Result<Option<Lease>> {
        let fetches = request.attachments().any(|one| matches!(one.payload, Payload::ImageUrl(_)));
        let parts = request.messages.iter_mut().flat_map(Message::parts_mut);
        let mut parts: Vec<_> = parts.filter(|part| matches!(part, Part::Attachment(_))).collect();
        if parts.is_empty() {
            return Ok(None);
        }
        let mut clock = Clock::start(self.time_limit);
        let bytes = parts.iter().map(|part| part.bytes()).sum::<usize>() + usize::from(fetches) * MAX_FETCHED_BYTES;
        let mut held_bytes = clock.take(&self.held_bytes, scope, bytes).await?;
        clock.run(self.fetch(&mut parts)).await?;

        let turn = clock.take(&self.readers, scope, 1).await?;
        let images = clock.run(self.replace(scope, parts)).await?;
        held_bytes.shrink_to(images.iter().map(|(_, image)| image.bytes.len()).sum());
        Ok(Some(Lease { _turn: turn, held_bytes, images, clock }))
    }

    /// Finds a damaged image while the request can still be refused. It is the costly part, and blocks.
    pub fn try_images(&self, scope: CacheScope, lease: &Lease) -> Result<()> {
        for (place, image) in lease.images.iter().filter(|(_, image)| !self.reader.is_whole(scope, image)) {
            lease.clock.check()?;
            self.reader.try_image(scope, image).map_err(|error| refusal(place, &error))?;
        }
        Ok(())
    }

    async fn fetch(&self, parts: &mut [&mut Part]) -> Result<()> {
        let fetch = async |part: &mut &mut Part| {
            let Part::Attachment(Attachment { place, payload }) = part else { return Ok(0) };
            let Payload::ImageUrl(url) = payload else { return Ok(0) };
            let failed = |error| Error::invalid(format!("{place} can't be fetched: {error}"));
            *payload = Payload::Image(self.fetcher.fetch(url).await.map_err(failed)?);
            Ok(part.bytes())
        };
        let (mut sizes, mut total) = (stream::iter(parts).map(fetch).buffer_unordered(FETCHES_AT_ONCE), 0);
        while let Some(size) = sizes.next().await.transpose()? {
            total += size;
            if total > MAX_FETCHED_BYTES {
                let limit = MAX_FETCHED_BYTES >> 20;
                return Err(Error::invalid(format!("the images by URL come to more than {limit} MiB")));
            }
        }
        Ok(())
    }

    /// Returns the images among them.
    async fn replace(&self, scope: CacheScope, parts: Vec<&mut Part>) -> Result<Vec<(String, Arc<Image>)>> {
        let (mut images, mut text_bytes) = (Vec::new(), 0);
        for part in parts {
            let Part::Attachment(Attachment { place, payload }) = std::mem::replace(part, Part::Text(String::new()))
            else {
                continue;
            };
            *part = self.reader.read(scope, payload).await.map_err(|error| refusal(&place, &error))?;
            match part {
                Part::Image(image) => images.push((place, Arc::clone(image))),
                text => text_bytes += text.bytes(),
            }
            if text_bytes > MAX_TEXT_BYTES {
                return Err(Error::invalid(format!("the files hold more than {} MiB of text", MAX_TEXT_BYTES >> 20)));
            }
        }
        Ok(images)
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

#[cfg(all(test, unix))]
mod tests {
    use tallow_chat::Content;

    use super::*;

    /// Left to its own limit, each stage would fail with another message.
    #[tokio::test]
    async fn one_deadline_ends_every_stage() {
        let (scope, silent) = (CacheScope::for_account("a"), std::net::TcpListener::bind("127.0.0.1:0").unwrap());
        // `yes` never reads its input, and never ends.
        let attachments = Attachments::new(FileReader::new("yes"), Fetcher::new(&["127.0.0.1/32".parse().unwrap()]));
        let attachments = Attachments { time_limit: Duration::from_millis(100), ..attachments };
        let refusal = async |payload| {
            let content = Content(vec![Part::Attachment(Attachment { place: String::new(), payload })]);
            let mut request = Request { messages: vec![Message::User(content)], ..Request::default() };
            attachments.read(scope, &mut request).await.err().unwrap().message
        };
        let url = Payload::ImageUrl(format!("http://{}", silent.local_addr().unwrap()));
        let pdf = Payload::File { name: None, charset: None, bytes: b"%PDF-".repeat(1 << 20) };
        for payload in [url, pdf.clone()] {
            assert_eq!(refusal(payload).await, "the images and files took over 100ms to fetch and read");
        }
        let turns = attachments.readers.take_now(scope, READERS);
        let never_read = refusal(pdf.clone()).await;
        let (read_late, ()) = futures::join!(refusal(pdf), async { drop(turns) });
        assert_eq!([never_read, read_late], ["too many images and files are being worked on"; 2]);
    }
}
