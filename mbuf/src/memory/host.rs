//! What the host says about its memory.

use std::fs;
use std::path::Path;

/// The size of the hugepages that `vm.nr_hugepages` counts, if the kernel has any.
pub(super) fn default_hugepage_size() -> Option<usize> {
    meminfo("Hugepagesize:")
}

/// The bytes that can be faulted in without waking the out-of-memory killer, if that is known.
pub(super) fn available_memory() -> Option<usize> {
    meminfo("MemAvailable:").into_iter().chain(control_group_limit()).min()
}

fn meminfo(label: &str) -> Option<usize> {
    let text = fs::read_to_string("/proc/meminfo").ok()?;
    let value = text.lines().find_map(|line| line.strip_prefix(label))?;
    let kibibytes: usize = value.trim().strip_suffix(" kB")?.parse().ok()?;
    kibibytes.checked_mul(1024)
}

/// The tightest limit on this process's control group or on one above it.
fn control_group_limit() -> Option<usize> {
    let groups = fs::read_to_string("/proc/self/cgroup").ok()?;
    let group = groups.lines().find_map(|line| line.strip_prefix("0::/"))?;
    Path::new(group)
        .ancestors()
        .map(|group| Path::new("/sys/fs/cgroup").join(group).join("memory.max"))
        .filter_map(|limit| fs::read_to_string(limit).ok()?.trim().parse().ok())
        .min()
}
