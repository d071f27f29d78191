//! Figures for Prometheus. No label comes from a client, so their number is fixed.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use prometheus_client::encoding::text::{encode, encode_registry};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets, linear_buckets};
use prometheus_client::registry::{Metric, Registry};
use tallow_ledger::{Outcome, Tokens};

use crate::ServedModel;

type Labels = Vec<(&'static str, String)>;

pub struct Metrics {
    registry: Registry,
    requests: Family<Labels, Counter>,
    tokens: Family<Labels, Counter>,
    draft_tokens: Family<Labels, Counter>,
    gauges: [Family<Labels, Gauge>; 2],
    histograms: [Family<Labels, Histogram>; 4],
}

/// One model's figures.
pub struct Meters {
    model: Labels,
    requests: Family<Labels, Counter>,
    tokens: Family<Labels, Counter>,
    queued: Gauge,
    running: Gauge,
    queue_seconds: Histogram,
    first_token_seconds: Histogram,
    token_seconds: Histogram,
    cache_hit_ratio: Histogram,
}

impl Default for Metrics {
    fn default() -> Self {
        fn add<M: Metric + Clone>(registry: &mut Registry, name: &str, help: &str, metric: M) -> M {
            registry.register(name, help, metric.clone());
            metric
        }
        let histograms = |buckets: fn() -> Histogram| Family::new_with_constructor(buckets);
        let seconds = || histograms(|| Histogram::new(exponential_buckets(0.001, 2.0, 19)));
        let shares = histograms(|| Histogram::new(linear_buckets(0.0, 0.125, 9)));
        let mut registry = Registry::with_prefix("tallow");
        Self {
            requests: add(&mut registry, "requests", "Requests that have ended", Family::default()),
            tokens: add(&mut registry, "tokens", "Their tokens; the prompt's include the cached", Family::default()),
            draft_tokens: add(&mut registry, "draft_tokens", "Tokens guessed, and guessed right", Family::default()),
            gauges: [
                add(&mut registry, "queued_requests", "Requests waiting for their first step", Family::default()),
                add(&mut registry, "running_requests", "Requests past their first step", Family::default()),
            ],
            histograms: [
                add(&mut registry, "queue_seconds", "Time to a request's first step", seconds()),
                add(&mut registry, "first_token_seconds", "Time to a request's first token", seconds()),
                add(&mut registry, "token_seconds", "Time from each token to the next", seconds()),
                add(&mut registry, "cache_hit_ratio", "The cached share of a prompt", shares),
            ],
            registry,
        }
    }
}

impl Metrics {
    pub fn of(&self, model: &str) -> Meters {
        let model = vec![("model", model.to_owned())];
        let [queued, running] = self.gauges.each_ref().map(|family| family.get_or_create_owned(&model));
        let [queue_seconds, first_token_seconds, token_seconds, cache_hit_ratio] =
            self.histograms.each_ref().map(|family| family.get_or_create_owned(&model));
        let (requests, tokens) = (self.requests.clone(), self.tokens.clone());
        Meters {
            model,
            requests,
            tokens,
            queued,
            running,
            queue_seconds,
            first_token_seconds,
            token_seconds,
            cache_hit_ratio,
        }
    }

    /// In OpenMetrics' text format.
    pub fn text(&self, models: &[ServedModel]) -> Result<String, std::fmt::Error> {
        self.copy_drafts(models);
        let mut text = String::new();
        encode_registry(&mut text, &self.registry)?;
        encode(&mut text, &self.load(models)).map(|()| text)
    }

    /// Engines count these themselves. A profile's are its base's.
    fn copy_drafts(&self, models: &[ServedModel]) {
        for model in models.iter().filter(|model| !model.card.is_profile()) {
            let tally = model.runner.engine.drafts();
            for (kind, count) in [("drafted", tally.drafted()), ("accepted", tally.accepted())] {
                let labels = vec![("model", model.card.id.clone()), ("kind", kind.into())];
                self.draft_tokens.get_or_create(&labels).inner().fetch_max(count, Relaxed);
            }
        }
    }

    /// The gauges that gateways choose a replica by, under the names that they know. A gateway reads one series of each,
    /// so they are for the whole server, and bear the default model's name.
    fn load(&self, models: &[ServedModel]) -> Registry {
        let name = models.first().map(|model| ("model_name".into(), model.card.id.clone().into()));
        let mut registry = Registry::with_labels(name.into_iter());
        let sum = |count: fn(Meters) -> Gauge| {
            models.iter().map(|model| count(self.of(&model.card.id)).get()).sum::<i64>() as f64
        };
        let fullest = models.iter().map(|model| model.runner.engine.cache_usage()).fold(0.0, f64::max);
        for (name, help, value) in [
            ("vllm:num_requests_waiting", "Requests waiting for their first step", sum(|meters| meters.queued)),
            ("vllm:num_requests_running", "Requests past their first step", sum(|meters| meters.running)),
            ("vllm:kv_cache_usage_perc", "The share of the fullest cache that they hold, from 0 to 1", fullest),
        ] {
            registry.register(name, help, ConstGauge::new(value));
        }
        registry
    }
}

impl Meters {
    pub fn watch(&self, since: Instant) -> Stopwatch<'_> {
        self.queued.inc();
        Stopwatch { meters: self, since, is_running: false, has_spoken: false, is_paused: false }
    }

    pub fn count(&self, outcome: Outcome, Tokens { prompt_tokens, cached_tokens, completion_tokens }: Tokens) {
        let with = |label, value: &str| [&self.model[..], &[(label, value.to_owned())]].concat();
        self.requests.get_or_create(&with("outcome", outcome.name())).inc();
        for (kind, count) in [("prompt", prompt_tokens), ("cached", cached_tokens), ("completion", completion_tokens)] {
            self.tokens.get_or_create(&with("kind", kind)).inc_by(count as u64);
        }
        if completion_tokens > 0 {
            self.cache_hit_ratio.observe(cached_tokens as f64 / prompt_tokens as f64);
        }
    }
}

/// Follows one request from the queue on.
pub struct Stopwatch<'a> {
    meters: &'a Meters,
    since: Instant,
    is_running: bool,
    has_spoken: bool,
    is_paused: bool,
}

impl Stopwatch<'_> {
    pub fn leave_queue(&mut self) {
        self.is_running = true;
        self.meters.queued.dec();
        self.meters.running.inc();
        self.meters.queue_seconds.observe(self.since.elapsed().as_secs_f64());
    }

    /// The time since the last token went on something other than making the next.
    pub fn pause(&mut self) {
        self.is_paused = true;
    }

    pub fn token(&mut self) {
        let (now, is_later) = (Instant::now(), std::mem::replace(&mut self.has_spoken, true));
        let wait = now - std::mem::replace(&mut self.since, now);
        let histogram = if is_later { &self.meters.token_seconds } else { &self.meters.first_token_seconds };
        if !std::mem::take(&mut self.is_paused) {
            histogram.observe(wait.as_secs_f64());
        }
    }
}

impl Drop for Stopwatch<'_> {
    fn drop(&mut self) {
        if self.is_running { &self.meters.running } else { &self.meters.queued }.dec();
    }
}
