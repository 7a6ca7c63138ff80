//! What shows that the host is using an interface.

use crate::host::Host;

/// Its master, or a device on top of it.
pub fn dependant(host: &Host, interface: &str) -> Option<String> {
    let folder = format!("sys/class/net/{interface}");
    if let Some(master) = host.link(format!("{folder}/master")) {
        return Some(format!("{interface} belongs to {master}"));
    }
    let upper =
        |file: &String| Some(format!("{} is on top of {interface}", file.strip_prefix("upper_")?));
    host.list(&folder).iter().find_map(upper)
}

/// One of its addresses.
pub fn address(interface: &str) -> Option<String> {
    // An old kind of alias has a colon and a label after the name.
    let is_own = |address: &if_addrs::Interface| address.name.split(':').next() == Some(interface);
    match if_addrs::get_if_addrs() {
        Ok(all) => all
            .into_iter()
            .find(is_own)
            .map(|own| format!("{interface} has the address {}", own.ip())),
        Err(error) => {
            Some(format!("{interface} may have an address, since those cannot be read: {error}"))
        }
    }
}
