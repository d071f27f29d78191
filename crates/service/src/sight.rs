//! A model's image encoder, on a thread of its own so that no step waits for it.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use moka::policy::EvictionPolicy;
use moka::sync::Cache;
use tallow_chat::{Image, ImageFormat, PlacedImage};
use tallow_engine::{CacheScope, Embedding, Error};
use tallow_kernels::Rows;
use tallow_model::{Picture, Tower};
use tokio::sync::oneshot;

pub const MAX_CACHE_BYTES: u64 = 256 << 20;
const CACHE_LIFETIME: Duration = Duration::from_secs(3600);

/// For an image that comes again where the KV cache doesn't have it, such as after other words.
type Encoded = Cache<(CacheScope, [u8; 32]), Rows>;

pub struct Sight {
    tower: Arc<dyn Tower>,
    tasks: mpsc::Sender<Task>,
    encoded: Encoded,
}

struct Task {
    scope: CacheScope,
    image: Arc<Image>,
    reply: oneshot::Sender<Result<Rows, Error>>,
}

/// Most of a budget is better spent on keys and values, which spare the model's work as well as the encoder's.
pub fn cache_bytes_within(budget: u64) -> u64 {
    (budget / 16).min(MAX_CACHE_BYTES)
}

impl Sight {
    /// `id` is the model's, for the log.
    pub fn start(tower: Arc<dyn Tower>, id: String, cache_bytes: u64) -> std::io::Result<Self> {
        let weigh = |_: &_, rows: &Rows| u32::try_from(4 * rows.count() * rows.width()).unwrap_or(u32::MAX);
        let encoded = Cache::builder().max_capacity(cache_bytes).weigher(weigh).time_to_idle(CACHE_LIFETIME);
        let (encoded, (tasks, inbox)) = (encoded.eviction_policy(EvictionPolicy::lru()).build(), mpsc::channel());
        let worker = Worker { tower: Arc::clone(&tower), encoded: encoded.clone(), id };
        std::thread::Builder::new().name("images".into()).spawn(move || worker.serve(&inbox))?;
        Ok(Self { tower, tasks, encoded })
    }

    /// Nothing is encoded unless the engine asks, which it doesn't for what it finds in its cache.
    pub fn embedding(&self, scope: CacheScope, PlacedImage { image, runs }: PlacedImage) -> Embedding {
        let (key, tasks, encoded) = (image.digest, self.tasks.clone(), self.encoded.clone());
        let compute = Box::new(move || {
            let (reply, rows) = oneshot::channel();
            match encoded.get(&(scope, key)) {
                Some(known) => drop(reply.send(Ok(known))),
                None => drop(tasks.send(Task { scope, image: Arc::clone(&image), reply })),
            }
            rows
        });
        Embedding { key, runs, compute }
    }
}

impl ImageFormat for Sight {
    fn placeholder(&self) -> &str {
        self.tower.placeholder()
    }

    fn token(&self) -> u32 {
        self.tower.token()
    }

    fn layout(&self, image: &Image) -> Vec<(String, usize)> {
        self.tower.layout(image.width, image.height)
    }
}

struct Worker {
    tower: Arc<dyn Tower>,
    encoded: Encoded,
    id: String,
}

impl Worker {
    /// The account that has gone longest without a turn is next.
    fn serve(&self, inbox: &mpsc::Receiver<Task>) {
        let (mut waiting, mut last_turns) = (Vec::<Task>::new(), HashMap::new());
        for turn in 0u64.. {
            if waiting.is_empty() {
                waiting.extend(inbox.recv());
            }
            waiting.extend(inbox.try_iter());
            let Some(next) = (0..waiting.len()).min_by_key(|&at| last_turns.get(&waiting[at].scope)) else { return };
            let task = waiting.remove(next);
            last_turns.insert(task.scope, turn);
            let rows =
                catch_unwind(AssertUnwindSafe(|| self.rows(&task))).unwrap_or_else(|_| Err("it panicked".into()));
            drop(task.reply.send(rows.map_err(|why| Error::Failed(format!("an image can't be encoded: {why}")))));
        }
    }

    fn rows(&self, Task { scope, image, reply }: &Task) -> Result<Rows, Box<dyn std::error::Error>> {
        let key = (*scope, image.digest);
        if let Some(known) = self.encoded.get(&key) {
            return Ok(known);
        }
        let check = || if reply.is_closed() { Err("its request has ended") } else { Ok(()) };
        let (start, ()) = (std::time::Instant::now(), check()?);
        let rgb = tallow_media::decode_image(&image.bytes)?.into_raw();
        let views = self.tower.views(&Picture { width: image.width, height: image.height, rgb });
        let parts = views.iter().map(|view| Ok((check()?, self.tower.encode(view)?).1));
        let rows = Rows::stack(&parts.collect::<Result<Vec<_>, Box<dyn std::error::Error>>>()?)?;
        tracing::info!(
            model = self.id,
            rows = rows.count(),
            seconds = start.elapsed().as_secs_f32(),
            "encoded an image"
        );
        self.encoded.insert(key, rows.clone());
        // Left to itself, the cache would go over its size for a while.
        self.encoded.run_pending_tasks();
        Ok(rows)
    }
}
