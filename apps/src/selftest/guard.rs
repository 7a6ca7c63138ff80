//! Keeping the suite off an interface that the host is using. It floods that, changes its MTU and takes its frames.

use pollmode::driver::Drivers;
use pollmode::driver::pci::Function;
use pollmode::{DeviceSpec, Error, Result};
use rustix::net::netdevice::{index_to_name, name_to_index};
use rustix::net::{AddressFamily, SocketType, socket};

use crate::devices::{Card, usage};
use crate::host::Host;

const FORCE: &str = "use a spare port, or give --force";

pub fn check(host: &Host, port: &DeviceSpec) -> Result<()> {
    let usage = interfaces_of(host, port)?.iter().find_map(|interface| {
        if host.link(format!("sys/class/net/{interface}")).is_none() {
            return Some(format!("/sys does not show what uses {interface}"));
        }
        usage::dependant(host, interface).or_else(|| usage::address(interface))
    });
    let Some(usage) = usage else { return Ok(()) };
    let remedy = if usage.contains("fe80:") {
        format!(
            "if that is all, turn IPv6 off there with `sysctl net.ipv6.conf.NAME.disable_ipv6=1`; or {FORCE}"
        )
    } else {
        FORCE.to_owned()
    };
    Err(Error::runtime(format!("the host is using {}: {usage}", port.name())).with_remedy(remedy))
}

/// The kernel's interfaces that `port` sends or receives on.
fn interfaces_of(host: &Host, port: &DeviceSpec) -> Result<Vec<String>> {
    let driver = Drivers::default().find(port)?.name();
    let mut found = Vec::new();
    for member in port.members() {
        for device in Drivers::default().ports_of(member)? {
            found.extend(interfaces_of(host, &device)?);
        }
    }
    for (key, value) in port.args().filter_map(|(key, value)| Some((key, value?))) {
        if key == "dev" {
            let card = Function::at(value).ok().and_then(|it| Card::at(host, it.address()));
            found.extend(card.into_iter().flat_map(|card| card.interfaces));
            found.extend(host.list(format!("sys/class/infiniband/{value}/device/net")));
        } else if key.contains("iface") && driver != "vhost" {
            match main_name(value) {
                Some(name) => found.push(name),
                // It makes its own.
                None if driver == "tap" => {}
                None => {
                    return Err(Error::runtime(format!("there is no interface `{value}`"))
                        .with_remedy("give the name that `ip link` shows first"));
                }
            }
        }
    }
    if found.is_empty() && driver == "vdev_netvsc" {
        return Err(Error::config(format!("`{}` would choose its own interface", port.name()))
            .with_remedy("give it `iface`"));
    }
    Ok(found)
}

/// `name` may be an alternative one.
fn main_name(name: &str) -> Option<String> {
    let socket = socket(AddressFamily::UNIX, SocketType::DGRAM, None).ok()?;
    index_to_name(&socket, name_to_index(&socket, name).ok()?).ok()
}
