//! What the host says about its memory.

use std::fs;

/// The size of the hugepages that `vm.nr_hugepages` counts, if the kernel has any.
pub(super) fn default_hugepage_size() -> Option<usize> {
    meminfo("Hugepagesize:")
}

/// The bytes that can be faulted in without waking the out-of-memory killer, if that is known.
pub(super) fn available_memory() -> Option<usize> {
    meminfo("MemAvailable:").into_iter().chain(crate::quota::memory_limit()).min()
}

fn meminfo(label: &str) -> Option<usize> {
    let text = fs::read_to_string("/proc/meminfo").ok()?;
    let value = text.lines().find_map(|line| line.strip_prefix(label))?;
    let kibibytes: usize = value.trim().strip_suffix(" kB")?.parse().ok()?;
    kibibytes.checked_mul(1024)
}
