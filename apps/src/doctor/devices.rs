//! Interfaces, RDMA devices, and the drivers that could open any. None is opened.

use pollmode::driver::Drivers;

use super::{Finding, Host};

const ETHERNET: u16 = 1;

/// A device's kernel driver, bus address and NUMA node, or "virtual".
fn hardware(host: &Host, folder: &str) -> String {
    let node =
        host.read::<u32>(format!("{folder}/device/numa_node")).map(|node| format!("node {node}"));
    let parts =
        [host.link(format!("{folder}/device/driver")), host.link(format!("{folder}/device")), node];
    Some(parts.into_iter().flatten().collect::<Vec<_>>().join(", "))
        .filter(|text| !text.is_empty())
        .unwrap_or("virtual".to_owned())
}

pub fn interfaces(host: &Host) -> Vec<Finding> {
    let check = |name: &String| {
        let folder = format!("sys/class/net/{name}");
        let (hardware, mtu) = (hardware(host, &folder), host.text(format!("{folder}/mtu")));
        let fact = |state| format!("{name} ({hardware}), MTU {mtu}: {state}");
        (host.read(format!("{folder}/type")) == Some(ETHERNET)).then(|| {
            match host.read(format!("{folder}/carrier")) {
                _ if !host.is_up(name) => {
                    Finding::bad(fact("down"), format!("sudo ip link set dev {name} up"))
                }
                Some(1) => Finding::good(fact("up")),
                _ => Finding::bad(
                    fact("no carrier"),
                    format!("check its cable or its peer, and `ethtool {name}`"),
                ),
            }
        })
    };
    or_none(host.list("sys/class/net").iter().filter_map(check).collect(), "no Ethernet interface")
}

pub fn rdma(host: &Host) -> Vec<Finding> {
    let mut findings = Vec::new();
    for name in host.list("sys/class/infiniband") {
        let folder = format!("sys/class/infiniband/{name}");
        for port in host.list(format!("{folder}/ports")) {
            let [state, layer] = ["state", "link_layer"]
                .map(|file| host.text(format!("{folder}/ports/{port}/{file}")));
            let state = state.rsplit(' ').next().unwrap_or_default().to_lowercase();
            let fact =
                format!("{name} port {port} ({}), {layer}: {state}", hardware(host, &folder));
            findings.push(Finding::checked(fact, state == "active", format!("bring up the interface that `rdma link show {name}/{port}` names, and check its cable")));
        }
    }
    if !findings.is_empty() && host.list("dev/infiniband").is_empty() {
        findings.push(Finding::bad(
            "there is no /dev/infiniband",
            "sudo modprobe ib_uverbs; in a container, pass the folder in",
        ));
    }
    or_none(findings, "none")
}

pub fn drivers() -> Vec<Finding> {
    let check = |driver: &dyn pollmode::driver::Driver| match driver.check_host() {
        Ok(()) => Finding::good(format!("{} can be used", driver.name())),
        Err(error) => {
            let text = error.to_string();
            let (cause, remedy) = text.split_once("; ").unwrap_or((&text, "see docs/drivers.md"));
            Finding::bad(format!("{} cannot be used: {cause}", driver.name()), remedy)
        }
    };
    Drivers::default().iter().map(check).collect()
}

pub fn or_none(findings: Vec<Finding>, fact: &str) -> Vec<Finding> {
    if findings.is_empty() { vec![Finding::good(fact)] } else { findings }
}
