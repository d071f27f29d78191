//! How much memory there is to spare, and giving back what is no longer needed.

use std::time::Duration;

use anyhow::{Context, Result};
use sysinfo::{Process, ProcessRefreshKind, ProcessesToUpdate, System};

const RELEASE_PERIOD: Duration = Duration::from_secs(5);

/// What could be allocated now, within the machine's memory and any control group's limit.
pub fn available() -> Result<u64> {
    let mut system = System::new().context("can't measure the memory")?;
    system.refresh_memory();
    let own = sysinfo::get_current_pid().ok();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(own.as_slice()), false, ProcessRefreshKind::nothing());
    let groups = [own.and_then(|own| system.process(own)).and_then(Process::cgroup_limits), system.cgroup_limits()];
    // A group's usage counts the files just read, which the kernel would drop: only its resident memory is spoken for.
    let headroom = groups.into_iter().flatten().map(|group| group.total_memory.saturating_sub(group.rss));
    Ok(headroom.fold(system.available_memory(), u64::min))
}

pub fn keep_releasing() -> ! {
    loop {
        std::thread::sleep(RELEASE_PERIOD);
        tallow_kernels::release_freed_memory();
    }
}
