//! Hugepages, and where they are.

use super::{Finding, Host};

const SMALL: &str = "hugepages/hugepages-2048kB";
/// Enough for the default pools of a few cards.
const ENOUGH_PAGES: u64 = 128;

pub fn hugepages(host: &Host, left_in_container: Option<u64>) -> Vec<Finding> {
    let count =
        |size: &str, name| host.read::<u64>(format!("sys/kernel/mm/{size}/{name}_hugepages"));
    let mut findings = vec![match count(SMALL, "nr").zip(count(SMALL, "free")) {
        Some((all, free)) => Finding::checked(
            format!("{free} of {all} pages of 2 MiB are free"),
            free >= ENOUGH_PAGES / 4,
            command_to_reserve(host, all + ENOUGH_PAGES),
        ),
        None => Finding::bad(
            "the kernel shows no pages of 2 MiB",
            "boot one with CONFIG_HUGETLBFS; in a container, mount /sys",
        ),
    }];
    let gigantic = count("hugepages/hugepages-1048576kB", "free").filter(|&free| free > 0);
    findings.extend(gigantic.map(|free| Finding::good(format!("{free} pages of 1 GiB are free"))));
    findings.extend(left_in_container.map(|left| {
        let fact = format!("the container's limit leaves {} MiB of them", left >> 20);
        Finding::checked(
            fact,
            left >> 21 >= ENOUGH_PAGES / 4,
            "raise it: in Kubernetes, `hugepages-2Mi: 256Mi` under the pod's limits",
        )
    }));
    findings
}

/// The sysctl counts pages of the default size, which can be up to 1 GiB.
fn command_to_reserve(host: &Host, pages: u64) -> String {
    if host.field("proc/meminfo", "Hugepagesize").is_some_and(|size| size != "2048 kB") {
        format!("echo {pages} | sudo tee /sys/kernel/mm/{SMALL}/nr_hugepages")
    } else {
        format!("sudo sysctl vm.nr_hugepages={pages}")
    }
}

pub fn nodes(host: &Host) -> Vec<Finding> {
    let mut nodes = host.list("sys/devices/system/node");
    nodes.retain(|name| name.starts_with("node"));
    if nodes.len() < 2 {
        return vec![Finding::good("one node, so placement does not matter")];
    }
    let check = |node: &String| {
        let folder = format!("sys/devices/system/node/{node}");
        let count =
            |name| host.read::<u64>(format!("{folder}/{SMALL}/{name}_hugepages")).unwrap_or(0);
        let (cpus, free) = (host.text(format!("{folder}/cpulist")), count("free"));
        let wanted = count("nr") + ENOUGH_PAGES;
        Finding::checked(
            format!("{node} has CPUs {cpus}, and {free} free hugepages"),
            free > 0,
            format!("echo {wanted} | sudo tee /{folder}/{SMALL}/nr_hugepages"),
        )
    };
    nodes.iter().map(check).collect()
}
