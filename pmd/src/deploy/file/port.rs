//! `[ports.NAME]`: the device, and its queues.

use std::sync::Arc;

use super::node::{Located, Node};
use super::source::Source;
use super::value_type::{self, ValueType};
use super::{keys, members, steering};
use crate::base::paths;
use crate::driver::{Arg, ArgKind, Driver, Drivers, read_secret, secret_given_twice};
use crate::flow::Rule;
use crate::plan::PortPlan;
use crate::service::{PortEntry, printable};
use crate::{DeviceSpec, PortConfig};

/// The keys that mean nothing on a port which does not receive.
const FOR_RECEIVING: [&str; 5] = ["rss", "macs", "vlans", "isolated", "strip_vlan"];

/// A port as the file gives it, before it is known which of its directions are used.
pub(super) struct PortDraft<'a> {
    pub(super) node: Node<'a>,
    pub(super) entry: PortEntry,
    pub(super) queues: u16,
    pub(super) receives: bool,
    /// How many streams send on it.
    pub(super) senders: usize,
    /// Whether a rule does.
    is_target: bool,
    driver: Arc<dyn Driver>,
    device: DeviceSpec,
    /// The tables and the drivers of a bond's members.
    members: Vec<(Node<'a>, Arc<dyn Driver>)>,
}

/// The arguments that are keys of a port.
pub(super) fn arguments_of(driver: &dyn Driver) -> impl Iterator<Item = &'static Arg> + use<> {
    let is_common = |arg: &Arg| keys::PORT.iter().any(|key| key.name == arg.name);
    Arg::accepted(driver.arguments())
        .filter(move |arg| arg.is_useful() && !arg.counts_queues && !is_common(arg))
}

fn keys_of(driver: &dyn Driver) -> Vec<String> {
    arguments_of(driver).map(Arg::key).collect()
}

pub(super) fn read_all<'a>(
    root: Node<'a>,
    drivers: &Drivers,
    source: &Source,
) -> Located<Vec<PortDraft<'a>>> {
    let ports = root.required("ports");
    if ports.entries().is_empty() {
        return ports.refuse("there are no ports", "add a table for each, under `[ports.NAME]`");
    }
    let (members, tables) = members::apart(ports)?;
    let names: Vec<_> = tables.iter().map(|node| node.key).collect();
    let drafts = tables.into_iter().map(|node| read(node, &names, &members, drivers, source));
    let mut drafts = drafts.collect::<Located<Vec<_>>>()?;
    let rules = drafts.iter().flat_map(|draft| &draft.entry.rules);
    for target in rules.filter_map(Rule::target).collect::<Vec<_>>() {
        drafts[usize::from(target)].is_target = true;
    }
    Ok(drafts)
}

fn read<'a>(
    node: Node<'a>,
    names: &[&str],
    all_members: &[Node<'a>],
    drivers: &Drivers,
    source: &Source,
) -> Located<PortDraft<'a>> {
    let queues = node.get("queues").and_then(Node::number).unwrap_or(1);
    let (driver, mut device) = device_of(node, queues, drivers, source)?;
    let mut members = Vec::new();
    for table in members::of(node, all_members) {
        let (its_driver, member) = device_of(table, queues, drivers, source)?;
        device = device.with_member(member);
        members.push((table, its_driver));
    }
    let (rules, rule_names) = steering::rules(node, queues, names)?;
    let peer = node.get("peer_mac").map(steering::mac).transpose()?;
    let entry = PortEntry { name: node.key.to_owned(), rules, rule_names, peer, is_ring: false };
    Ok(PortDraft {
        node,
        entry,
        queues,
        receives: false,
        senders: 0,
        is_target: false,
        driver,
        device,
        members,
    })
}

/// The device that a table describes.
fn device_of(
    node: Node<'_>,
    queues: u16,
    drivers: &Drivers,
    source: &Source,
) -> Located<(Arc<dyn Driver>, DeviceSpec)> {
    if !node.value().is_table() || node.key.is_empty() {
        return node
            .refuse_key("a port needs a name and a table", "put its keys under `[ports.NAME]`");
    }
    let (driver, implied) = driver_of(node, drivers)?;
    let mut counts =
        driver.arguments().iter().filter(|arg| arg.counts_queues && arg.name != "queues");
    if let Some(count) = counts.find_map(|arg| node.get(&arg.key())) {
        return count.refuse_key(format!("`{}` is not a key here", count.key), "write `queues`");
    }
    value_type::check_table(node, keys::PORT, &keys_of(&*driver))?;

    let mut given = Vec::new();
    for entry in node.entries() {
        if entry.key == Arg::SECRET_FILE.name {
            // As an argument, so that a reload sees another secret as another device.
            given.push(("secret", secret_from(entry, node, source)?));
        } else if let Some(arg) =
            arguments_of(&*driver).find(|arg| arg.key() == entry.key && **arg != Arg::MEMBER)
        {
            for item in if arg.repeats { entry.items() } else { vec![entry] } {
                given.push((arg.name, value_of(arg, item, source)?));
            }
        }
    }

    let name = printable(&node.key.replace('\\', "\\\\"));
    let mut device = DeviceSpec::new(format!("net_{}:{name}", driver.name()));
    // In the driver's order, so that moving a key in the file does not make it another device.
    for arg in driver.arguments() {
        let by_address = implied.args().find_map(|(key, value)| value.filter(|_| key == arg.name));
        let own = given.iter().filter(|(key, _)| *key == arg.name);
        let is_set_by_queues = arg.counts_queues
            && (arg.counts_beside.is_empty()
                || given.iter().any(|(key, _)| arg.counts_beside.contains(key)));
        device = match (arg.kind, by_address) {
            _ if own.clone().next().is_some() => {
                own.fold(device, |all, (key, value)| all.with(*key, value))
            }
            (ArgKind::Number(_, most), _) if is_set_by_queues => {
                device.with(arg.name, most.min(u32::from(queues)))
            }
            (_, Some(value)) => device.with(arg.name, value),
            _ if arg.required => {
                return Err(value_type::missing(node, &arg.key(), ValueType::of(arg)));
            }
            _ => device,
        };
    }

    Ok((driver, device))
}

/// The driver, and the arguments that a PCI address stands for.
fn driver_of(node: Node<'_>, drivers: &Drivers) -> Located<(Arc<dyn Driver>, DeviceSpec)> {
    let (named, device) = match (node.get("driver"), node.get("pci")) {
        (Some(name), None) => {
            ValueType::Text("af_packet").check(name)?;
            let names: Vec<_> = drivers.iter().map(Driver::name).collect();
            value_type::choose(name, "driver", names.into_iter())?;
            (name, DeviceSpec::new(format!("net_{}", name.text().unwrap_or_default())))
        }
        (None, Some(pci)) => {
            let address = pci.text().and_then(|text| DeviceSpec::new(text.trim()).pci_address());
            let address =
                address.ok_or_else(|| pci.invalid("one PCI address, such as \"0000:03:00.0\""))?;
            let ports = drivers.ports_of(DeviceSpec::new(&address)).map_err(|error| {
                pci.error(error.with_remedy("`lspci -D` lists the addresses; a card that pollmode does not drive works with `driver = \"af_packet\"`"))
            })?;
            (pci, ports.into_iter().next().unwrap_or(DeviceSpec::new(address)))
        }
        (Some(_), Some(pci)) => {
            return pci.refuse_key(
                "a PCI address chooses its own driver",
                "give `driver` or `pci`, not both",
            );
        }
        (None, None) => {
            // One of the two may be there, misspelt.
            let all_keys: Vec<_> = drivers.iter().flat_map(keys_of).collect();
            value_type::check_table(node, keys::PORT, &all_keys)?;
            return Err(value_type::missing(node, "driver", ValueType::Text("af_packet")));
        }
    };
    Ok((drivers.find(&device).map_err(|error| named.error(error))?, device))
}

fn value_of(arg: &Arg, node: Node<'_>, source: &Source) -> Located<String> {
    ValueType::of(arg).check(node)?;
    let value = match node.text() {
        Some("") => return Err(node.invalid("text that is not empty")),
        Some(path @ paths::STANDARD_STREAM) => path.to_owned(),
        Some(path) if matches!(arg.kind, ArgKind::InputFile | ArgKind::OutputFile) => {
            let path = source.resolve(path);
            if arg.kind == ArgKind::OutputFile && paths::is_same(&path, &source.absolute) {
                return node.refuse("that would overwrite this file", "write to another");
            }
            path.into_os_string()
                .into_string()
                .map_err(|_| node.invalid("a path that is UTF-8, with its folders"))?
        }
        Some(text) => text.to_owned(),
        None => node.number().unwrap_or(u64::from(node.is_true())).to_string(),
    };
    arg.check(&value).map(|()| value).map_err(|error| node.error(error))
}

fn secret_from(node: Node<'_>, port: Node<'_>, source: &Source) -> Located<String> {
    ValueType::Text("FILE").check(node)?;
    if port.get("secret").is_some() {
        return Err(node.key_error(secret_given_twice()));
    }
    read_secret(&source.resolve(node.text().unwrap_or_default())).map_err(|error| node.error(error))
}

impl PortDraft<'_> {
    pub(super) fn plan(&self, drivers: &Drivers) -> Located<PortPlan> {
        let node = self.node;
        let config = PortConfig {
            rx_queues: if self.receives { self.queues } else { 0 },
            tx_queues: if self.sends() { self.queues } else { 0 },
            rx_depth: node.get("rx_depth").and_then(Node::number),
            tx_depth: node.get("tx_depth").and_then(Node::number),
            mtu: node.get("mtu").and_then(Node::number),
            rss: steering::rss(node.get("rss"), self.queues)?,
            filter: steering::filter(node, self.receives)?,
            strip_vlan: node.switch("strip_vlan", false),
            verify_checksums: node.switch("verify_checksums", false),
            ..PortConfig::default()
        };
        self.check_use()?;
        let mut plan = PortPlan::new(drivers, &self.device, config);
        if node.get("rss").is_none() {
            plan = plan.and_then(PortPlan::prefer_device_rss);
        }
        plan.map_err(|error| node.error(error))
    }

    /// Whether it is a bond that has a member of this name.
    pub(super) fn has_member(&self, name: &str) -> bool {
        self.members.iter().any(|(table, _)| table.key == name)
    }

    fn sends(&self) -> bool {
        self.senders > 0 || self.is_target
    }

    /// Refuses a port that no forward uses, and the keys of a direction that none uses.
    fn check_use(&self) -> Located<()> {
        let (name, sends) = (&self.entry.name, self.sends());
        let never_polled = format!("port `{name}` is never polled");
        if !self.receives && !sends {
            return self.node.refuse(never_polled, "name it in a `[[forward]]`, or remove it");
        }
        let file_key = |kind| {
            let members = self.members.iter().map(|(table, driver)| (*table, driver));
            std::iter::once((self.node, &self.driver)).chain(members).find_map(|(table, driver)| {
                let mut files = arguments_of(&**driver).filter(|arg| arg.kind == kind);
                files.find_map(|arg| table.get(&arg.key()))
            })
        };
        if !sends && let Some(key) = file_key(ArgKind::OutputFile) {
            return key.refuse_key(
                format!("nothing is sent to port `{name}`, so this file would only be emptied"),
                format!("name the port in a `to`, or leave `{}` out", key.key),
            );
        }
        let is_idle = |rule: &Rule| !if rule.egress { sends } else { self.receives };
        let rules = &self.entry.rules;
        let has_idle = rules.iter().any(is_idle) || rules.is_empty() && !self.receives;
        if let Some(key) = self.node.get("rules").filter(|_| has_idle) {
            return if sends {
                key.refuse_key(never_polled, "name it in a `from`, or leave its ingress rules out")
            } else {
                key.refuse_key(
                    format!("nothing is sent to port `{name}`"),
                    "name it in a `to`, or leave its egress rules out",
                )
            };
        }
        let for_receiving = || FOR_RECEIVING.iter().find_map(|key| self.node.get(key));
        if !self.receives
            && let Some(key) = file_key(ArgKind::InputFile).or_else(for_receiving)
            && key.value().as_bool() != Some(false)
        {
            let remedy = format!("name it in a `from`, or leave `{}` out", key.key);
            return key.refuse_key(never_polled, remedy);
        }
        Ok(())
    }
}
