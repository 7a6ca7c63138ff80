//! Bonds as testpmd numbers them. In DPDK a member keeps its port id, so scripts count on the bond having the next.
//! Here the bond owns the member's device, and an idle port that nothing shows holds the id.

use pollmode::driver::{Arg, Drivers};
use pollmode::{DeviceSpec, Error, Phase, Port, PortId, Result, Runtime};

const HOLDER: &str = "net_null:member:";

/// The device that holds the id of `member`.
pub fn holder(member: &DeviceSpec) -> DeviceSpec {
    DeviceSpec::new(format!("{HOLDER}{}", member.name())).with("no-rx", 1)
}

pub fn is_holder(name: &str) -> bool {
    name.starts_with(HOLDER)
}

/// The port that holds the id of the member called `name`. One that was given only within its bond has none.
pub fn holder_of<'a>(runtime: &'a Runtime, name: &str) -> Option<&'a Port> {
    runtime.ports().iter().find(|port| {
        let info = port.info();
        info.phase != Phase::Closed && info.name.strip_prefix(HOLDER) == Some(name)
    })
}

/// `bond`, with other `members`, and with `key` set to a value or left out.
pub fn rebuilt(
    bond: &DeviceSpec,
    members: impl IntoIterator<Item = DeviceSpec>,
    (key, value): (&str, Option<&str>),
) -> DeviceSpec {
    let kept = bond.args().filter(|(other, _)| ![key, Arg::MEMBER.name].contains(other));
    let args = kept.chain(value.map(|value| (key, Some(value))));
    let bond = args.fold(DeviceSpec::new(bond.name()), |bond, (key, value)| {
        bond.with(key, value.unwrap_or_default())
    });
    members.into_iter().fold(bond, DeviceSpec::with_member)
}

/// Gives each bond the `ports` that it names, by name, PCI address or id, and leaves a holder in their places.
pub fn gather(drivers: &Drivers, ports: &mut [DeviceSpec]) -> Result<()> {
    let given = ports.to_vec();
    let find = |name: &str| -> Option<PortId> {
        let device = DeviceSpec::new(name);
        let by_address = device.pci_address().and_then(|_| drivers.ports_of(device).ok()?.pop());
        let full = by_address.as_ref().map_or(name, DeviceSpec::name);
        let by_id = || name.parse().ok().filter(|&id| id < given.len());
        given.iter().position(|port| port.name() == full).or_else(by_id)
    };
    for (id, bond) in given.iter().enumerate().filter(|(_, it)| it.members().next().is_some()) {
        let mut members = Vec::new();
        for member in bond.members() {
            members.push(match find(member.name()).filter(|_| member.args().next().is_none()) {
                Some(own) if is_holder(ports[own].name()) => {
                    let twice = format!("`{}` is a member twice", given[own].name());
                    return Err(Error::config(twice).with_remedy("name it once, in one bond"));
                }
                Some(own) => std::mem::replace(&mut ports[own], holder(&given[own])),
                None if member.name().parse::<PortId>().is_ok() => {
                    let unknown =
                        Error::config(format!("there is no port {} to be a member", member.name()));
                    return Err(
                        unknown.with_remedy(format!("the ports are 0 to {}", given.len() - 1))
                    );
                }
                None => member,
            });
        }
        let primary = bond.args().find_map(|(key, name)| name.filter(|_| key == "primary"));
        let primary = primary.map(|name| find(name).map_or(name, |own| given[own].name()));
        ports[id] = rebuilt(bond, members, ("primary", primary));
    }
    Ok(())
}
