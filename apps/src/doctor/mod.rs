//! `pollmode doctor`: what this host can do. It reads, and changes nothing.

mod cpus;
mod devices;
mod memory;
mod privileges;
mod vfio;

use std::fmt::Display;

use pollmode::service::printable;

use crate::console;
use crate::host::Host;

/// A fact about the host, and the fix if one is needed.
#[derive(Debug, PartialEq)]
struct Finding {
    fact: String,
    fix: Option<String>,
}

impl Finding {
    fn good(fact: impl Display) -> Self {
        Self { fact: fact.to_string(), fix: None }
    }

    fn bad(fact: impl Display, fix: impl Display) -> Self {
        Self::checked(fact, false, fix)
    }

    /// A finding that needs `fix` unless it `is_good`.
    fn checked(fact: impl Display, is_good: bool, fix: impl Display) -> Self {
        Self { fix: (!is_good).then(|| fix.to_string()), ..Self::good(fact) }
    }
}

pub fn run() {
    let (host, allowed) = (Host("/".into()), pollmode::allowed_cpus());
    let sections = [
        ("Hugepages", memory::hugepages(&host, pollmode::hugepages_left())),
        ("NUMA", memory::nodes(&host)),
        ("Limits", privileges::limits(&host)),
        ("Capabilities", privileges::capabilities(&host)),
        ("CPUs", cpus::findings(&host, &allowed, pollmode::cpu_quota())),
        ("Interfaces", devices::interfaces(&host)),
        ("RDMA devices", devices::rdma(&host)),
        ("Cards for VFIO", vfio::cards(&host)),
        ("Drivers", devices::drivers()),
    ];
    for (title, findings) in sections {
        console::print(format_args!("{title}\n"));
        for Finding { fact, fix } in findings {
            let fact = printable(&fact);
            console::print(match fix {
                Some(fix) => format!(
                    "  {}  {fact}\n        {}\n",
                    console::highlight("fix "),
                    printable(&fix)
                ),
                None => format!("  ok    {fact}\n"),
            });
        }
    }
    console::print("\npollmode runs without any of these fixes. They add speed, or a driver.\n");
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn fixes(findings: Vec<Finding>) -> String {
        findings.into_iter().filter_map(|finding| finding.fix).collect::<Vec<_>>().join("\n")
    }

    fn all_fixes(files: &[(&str, &str)], limits: (Option<u64>, Option<f64>)) -> String {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in files {
            let file = root.path().join(name);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, text).unwrap();
        }
        let host = Host(root.path().to_owned());
        let findings = [
            memory::hugepages(&host, limits.0),
            memory::nodes(&host),
            privileges::limits(&host),
            privileges::capabilities(&host),
            cpus::findings(&host, &[0, 1, 2, 3], limits.1),
            devices::interfaces(&host),
            devices::rdma(&host),
            vfio::cards(&host),
        ];
        fixes(findings.into_iter().flatten().collect())
    }

    const TUNED: &[(&str, &str)] = &[
        ("sys/kernel/mm/hugepages/hugepages-2048kB/nr_hugepages", "512"),
        ("sys/kernel/mm/hugepages/hugepages-2048kB/free_hugepages", "500"),
        ("sys/devices/system/node/node0/hugepages/hugepages-2048kB/free_hugepages", "250"),
        ("sys/devices/system/node/node1/hugepages/hugepages-2048kB/free_hugepages", "250"),
        (
            "proc/self/limits",
            "Max open files   65536  65536  files\nMax locked memory  unlimited  unlimited  bytes",
        ),
        ("proc/self/status", "CapEff:\t0000008000007000"),
        ("proc/cpuinfo", "flags\t\t: avx2 pclmulqdq constant_tsc nonstop_tsc"),
        ("sys/devices/system/cpu/isolated", "2-3"),
        ("sys/devices/system/cpu/cpu1/cpufreq/scaling_governor", "performance"),
        ("sys/class/net/eth1/type", "1"),
        ("sys/class/net/eth1/flags", "0x1003"),
        ("sys/class/net/eth1/carrier", "1"),
        ("sys/class/infiniband/mlx5_0/ports/1/state", "4: ACTIVE"),
        ("sys/class/infiniband/mlx5_0/ports/1/link_layer", "Ethernet"),
        ("dev/infiniband/uverbs0", ""),
    ];

    #[test]
    fn a_card_that_the_host_is_using_is_not_offered_for_vfio() {
        let fixes = |flags| {
            let card = [
                ("sys/bus/pci/devices/0000:03:00.0/class", "0x020000"),
                ("sys/bus/pci/devices/0000:03:00.0/vendor", "0x8086"),
                ("sys/bus/pci/devices/0000:03:00.0/device", "0x1533"),
                ("sys/bus/pci/devices/0000:03:00.0/net/eno1/mtu", "1500"),
                ("sys/class/net/eno1/flags", flags),
            ];
            all_fixes(&[TUNED, &card].concat(), (None, None))
        };
        assert!(fixes("0x1003").contains("leave it, and use `--vdev net_af_xdp0,iface=eno1`"));
        assert!(fixes("0x1002").contains("intel_iommu=on"));
    }

    #[test]
    fn a_tuned_host_needs_nothing_and_each_flaw_gets_its_command() {
        assert_eq!(all_fixes(TUNED, (None, None)), "");
        assert!(all_fixes(TUNED, (Some(0), None)).contains("hugepages-2Mi"));
        assert!(all_fixes(TUNED, (None, Some(1.5))).contains("--cpuset-cpus"));
        let unprivileged = [
            ("proc/self/limits", "Max locked memory  65536  65536  bytes"),
            ("proc/self/status", "CapEff:\t0"),
        ];
        assert!(all_fixes(&[TUNED, &unprivileged].concat(), (None, None)).contains("ulimit -l"));
        let large_pages = [(TUNED[1].0, "0"), ("proc/meminfo", "Hugepagesize:     524288 kB")];
        let fixes = all_fixes(&[TUNED, &large_pages].concat(), (None, None));
        assert!(fixes.contains("echo 640 | sudo tee /sys/kernel/mm/hugepages/hugepages-2048kB/"));
        for (file, text, fix) in [
            (1, "0", "sysctl vm.nr_hugepages=640"),
            (3, "0", "node1/hugepages"),
            (4, "Max open files  1024  4096  files", "ulimit -n"),
            (5, "CapEff:\t0000008000005000", "setcap cap_net_raw"),
            (6, "flags\t\t: avx2", "host-passthrough"),
            (7, "", "isolcpus=1-3"),
            (8, "powersave", "cpupower frequency-set"),
            (10, "0x1002", "ip link set dev eth1 up"),
            (11, "0", "ethtool eth1"),
            (12, "1: DOWN", "rdma link show mlx5_0/1"),
        ] {
            let mut files = TUNED.to_vec();
            files[file].1 = text;
            let fixes = all_fixes(&files, (None, None));
            assert!(fixes.contains(fix) && fixes.lines().count() == 1, "{fix}: {fixes}");
        }
    }
}
