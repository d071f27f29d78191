//! Progress on standard error: a bar on a terminal, and a line now and then in a log.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};

const LINES: u64 = 5;
/// What is done sooner gets no line.
const QUIET_TIME: Duration = Duration::from_secs(1);

pub struct Progress {
    bar: ProgressBar,
    lines_written: AtomicU64,
}

impl Progress {
    pub fn new(what: String) -> Self {
        let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} ({eta})");
        let bar = if crate::log::is_json() { ProgressBar::hidden() } else { ProgressBar::no_length() };
        let bar = bar.with_style(style.expect("the template is valid"));
        Self { bar: bar.with_message(what).with_finish(ProgressFinish::AndClear), lines_written: AtomicU64::new(0) }
    }

    pub fn set(&self, done: u64, total: u64) {
        let Some(line) = (done.min(total) * LINES).checked_div(total) else { return };
        self.bar.set_length(total);
        self.bar.set_position(done);
        let is_due = self.bar.is_hidden() && self.bar.elapsed() >= QUIET_TIME;
        if is_due && self.lines_written.fetch_max(line + 1, Relaxed) <= line {
            tracing::info!("{}: {}% of {}", self.bar.message(), done.min(total) * 100 / total, HumanBytes(total));
        }
    }
}
