//! What the host says about its memory.

use std::fs;
use std::sync::LazyLock;

use rustix::process::{Resource, getrlimit};

/// The size of the hugepages that `vm.nr_hugepages` counts, if the kernel has any.
pub(super) fn default_hugepage_size() -> Option<usize> {
    meminfo("Hugepagesize:")
}

/// The bytes in a cache line. Some Arm CPUs have 128.
pub(crate) fn cache_line_size() -> usize {
    static SIZE: LazyLock<usize> = LazyLock::new(|| {
        let text =
            fs::read_to_string("/sys/devices/system/cpu/cpu0/cache/index0/coherency_line_size");
        text.ok().and_then(|text| text.trim().parse().ok()).unwrap_or(64).clamp(64, 128)
    });
    *SIZE
}

/// The bytes that can be mapped, and faulted in without waking the out-of-memory killer, if that is known.
#[doc(hidden)]
pub fn available_memory() -> Option<usize> {
    let left =
        |limit: usize, used| limit.saturating_sub(bytes_in("/proc/self/status", used).unwrap_or(0));
    let of_group = crate::quota::memory_limit().map(|limit| left(limit, "RssAnon:"));
    let of_address_space =
        getrlimit(Resource::As).current.map(|limit| left(limit as usize, "VmSize:"));
    [meminfo("MemAvailable:"), of_group, of_address_space].into_iter().flatten().min()
}

fn meminfo(label: &str) -> Option<usize> {
    bytes_in("/proc/meminfo", label)
}

fn bytes_in(file: &str, label: &str) -> Option<usize> {
    let text = fs::read_to_string(file).ok()?;
    let value = text.lines().find_map(|line| line.strip_prefix(label))?;
    let kibibytes: usize = value.trim().strip_suffix(" kB")?.parse().ok()?;
    kibibytes.checked_mul(1024)
}
