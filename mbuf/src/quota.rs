//! What a container, or any control group, allows this process.

use std::fs;
use std::path::{Path, PathBuf};

/// The CPUs' worth of time that the process may use, if that is limited.
///
/// One that uses it up is paused for the rest of each period, usually 100 ms, and its queues overflow.
pub fn cpu_quota() -> Option<f64> {
    Groups::own()?.cpu_quota()
}

/// The bytes of 2 MiB hugepages that the process may still take, if that is limited.
pub fn hugepages_left() -> Option<u64> {
    Groups::own()?.hugepages_left()
}

/// The bytes of memory that the process may have, if that is limited.
pub(crate) fn memory_limit() -> Option<usize> {
    Groups::own()?.memory_limit()
}

struct Groups {
    /// The text of `/proc/self/cgroup`.
    memberships: String,
    mount: PathBuf,
}

impl Groups {
    fn own() -> Option<Self> {
        Some(Self {
            memberships: fs::read_to_string("/proc/self/cgroup").ok()?,
            mount: "/sys/fs/cgroup".into(),
        })
    }

    /// The folders of our group and of all above it, in either version of the hierarchy.
    fn folders(&self, controller: &str) -> impl Iterator<Item = PathBuf> {
        let group = move |line| {
            let (controllers, group) = str::split_once(line, ':')?.1.split_once(":/")?;
            let is_meant =
                controllers.is_empty() || controllers.split(',').any(|name| name == controller);
            is_meant.then(|| {
                Path::new(group)
                    .ancestors()
                    .map(move |group| self.mount.join(controllers).join(group))
            })
        };
        self.memberships.lines().filter_map(group).flatten()
    }

    fn cpu_quota(&self) -> Option<f64> {
        let quota = |folder: PathBuf| {
            let words = |file| fs::read_to_string(folder.join(file)).unwrap_or_default();
            let text = ["cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"].map(words).join(" ");
            let mut numbers = text.split_whitespace().map(|word| word.parse::<u32>().ok());
            Some(f64::from(numbers.next()??) / f64::from(numbers.next()??))
        };
        self.folders("cpu").filter_map(quota).min_by(f64::total_cmp)
    }

    fn memory_limit(&self) -> Option<usize> {
        let files = self.folders("memory").flat_map(|folder| {
            ["memory.max", "memory.limit_in_bytes"].map(|name| folder.join(name))
        });
        files.filter_map(|file| fs::read_to_string(file).ok()?.trim().parse().ok()).min()
    }

    fn hugepages_left(&self) -> Option<u64> {
        /// Version 1 spells "no limit" as a number near 2^63.
        const UNLIMITED: u64 = 1 << 62;
        let left = |folder: PathBuf| {
            let read = |name| {
                fs::read_to_string(folder.join(format!("hugetlb.2MB.{name}")))
                    .ok()?
                    .trim()
                    .parse::<u64>()
                    .ok()
            };
            let limit = read("max")
                .or_else(|| read("limit_in_bytes"))
                .filter(|&limit| limit < UNLIMITED)?;
            Some(limit.saturating_sub(read("current").or_else(|| read("usage_in_bytes"))?))
        };
        self.folders("hugetlb").filter_map(left).min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn limits(
        memberships: &str,
        files: &[(&str, &str)],
    ) -> (Option<f64>, Option<u64>, Option<usize>) {
        let mount = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let file = mount.path().join(name);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, format!("{text}\n")).unwrap();
        }
        let groups = Groups { memberships: memberships.to_owned(), mount: mount.path().to_owned() };
        (groups.cpu_quota(), groups.hugepages_left(), groups.memory_limit())
    }

    #[test]
    fn the_tightest_limit_counts_in_either_version() {
        let second = [
            ("pod/cpu.max", "150000 100000"),
            ("pod/box/cpu.max", "max 100000"),
            ("pod/memory.max", "4096"),
            ("pod/box/memory.max", "max"),
            ("pod/box/hugetlb.2MB.max", "8388608"),
            ("pod/box/hugetlb.2MB.current", "2097152"),
        ];
        assert_eq!(limits("0::/pod/box\n", &second), (Some(1.5), Some(6 << 20), Some(4096)));
        assert_eq!(limits("0::/other\n", &second), (None, None, None));

        let first = [
            ("cpu,cpuacct/cpu.cfs_quota_us", "-1"),
            ("cpu,cpuacct/cpu.cfs_period_us", "100000"),
            ("cpu,cpuacct/box/cpu.cfs_quota_us", "50000"),
            ("cpu,cpuacct/box/cpu.cfs_period_us", "100000"),
            ("hugetlb/hugetlb.2MB.limit_in_bytes", "9223372036852678656"),
            ("hugetlb/hugetlb.2MB.usage_in_bytes", "0"),
            ("memory/box/memory.limit_in_bytes", "8192"),
        ];
        assert_eq!(
            limits("4:cpu,cpuacct:/box\n2:hugetlb:/\n1:memory:/box\n", &first),
            (Some(0.5), None, Some(8192))
        );
    }
}
