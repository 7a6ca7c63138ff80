//! Which frames a port admits. All of this can change under traffic.

use pollmode::header::{MacAddr, ether_type};

use super::{Arguments, CommandError, CommandResult, Session, port, ports, reply};
use crate::testpmd::offloads::RxOffloads;

pub fn mode(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    Ok(session.configure(&ports(session, args)?, |port| {
        let filter = &mut port.filter;
        *(if args.has("promisc") { &mut filter.promiscuous } else { &mut filter.all_multicast }) =
            args.has("on");
    })?)
}

pub fn address(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    let (port, mac) = (port(session, args)?, args.value::<MacAddr>("MAC")?);
    let reject = |reason: &dyn std::fmt::Display| {
        CommandError::new("mac_addr_cmd error: (Invalid argument)", reason).at(args.span("MAC"))
    };
    if mac == MacAddr::default() || (mac.is_multicast() && args.has("set")) {
        return Err(reject(&"expected a unicast address that is not all zeros"));
    }
    let is_own = mac == port.info().mac;
    if is_own && args.has("remove") {
        return Err(reject(&"this is the port's own address; change it with `mac_addr set`"));
    }
    let changed = session.configure(&[port], |port| {
        port.filter.macs.remove(&mac);
        port.filter.macs.extend((args.has("add") && !is_own).then_some(mac));
        port.filter.mac = args.has("set").then_some(mac).or(port.filter.mac);
    });
    changed.map_err(|error| reject(&error))
}

pub fn group(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    let (port, mac, adds) = (port(session, args)?, args.value::<MacAddr>("MAC")?, args.has("add"));
    let reject = |headline: String, advice: &str| {
        Err(CommandError::new(headline, advice).at(args.span("MAC")))
    };
    let listed = format!("`show port {} mcast_macs` lists the groups", port.id());
    match (mac.is_multicast(), port.info().config.filter.macs.contains(&mac), adds) {
        (false, ..) => reject(
            format!("Invalid multicast addr {mac}"),
            "expected an address whose first byte is odd",
        ),
        (_, true, true) => reject("multicast address already filtered by port".to_owned(), &listed),
        (_, false, false) => {
            reject(format!("multicast address not filtered by port {}", port.id()), &listed)
        }
        _ => Ok(session.configure(&[port], |port| {
            port.filter.macs.remove(&mac);
            port.filter.macs.extend(adds.then_some(mac));
        })?),
    }
}

pub fn show(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    let (info, groups) = (port(session, args)?.info(), args.has("mcast_macs"));
    let addresses = [info.mac].into_iter().chain(info.config.filter.macs);
    let lines: Vec<_> = addresses
        .filter(|mac| mac.is_multicast() == groups)
        .map(|mac| format!("  {mac}\n"))
        .collect();
    reply(format_args!(
        "Number of {}MAC address added: {}\n{}",
        if groups { "Multicast " } else { "" },
        lines.len(),
        lines.concat()
    ))
}

pub fn vlan_offload(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    super::offloads::change(
        session,
        &port(session, args)?,
        |RxOffloads { port, filters_vlans, .. }| {
            let switches = [
                ("strip", &mut port.strip_vlan),
                ("filter", filters_vlans),
                ("extend", &mut port.qinq.extend),
                ("qinq_strip", &mut port.qinq.strip),
            ];
            switches
                .into_iter()
                .filter(|(name, _)| args.has(name))
                .for_each(|(_, switch)| *switch = args.has("on"));
        },
    )
}

pub fn tag_type(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    let (port, kind) = (port(session, args)?, args.number("N") as u16);
    if args.has("inner") {
        return if kind == ether_type::VLAN {
            Ok(())
        } else {
            Err(args.wrong("N", "an inner tag is always of type 0x8100"))
        };
    }
    session
        .configure(&[port], |port| port.qinq.outer_type = kind)
        .map_err(|error| args.wrong("N", error))
}

pub fn vlan(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    let (port, vlan) = (port(session, args)?, super::vlan_id(args)?.unwrap_or(0));
    let (id, mut vlans) = (port.id(), port.info().config.filter.vlans);
    if vlans.is_empty() {
        let advice = format!("type `vlan set filter on {id}` first");
        return Err(CommandError::new(format!("Port {id}: VLAN-filtering disabled"), advice)
            .at(args.span("PORT")));
    }
    vlans.remove(&vlan);
    vlans.extend(args.has("add").then_some(vlan).into_iter().chain([0]));
    session.configure(&[port], |port| port.filter.vlans.clone_from(&vlans))?;
    session.port_states.entry(id).or_default().vlans = vlans;
    Ok(())
}
