//! Which frames a port admits. All of this can change under traffic.

use pollmode::header::MacAddr;

use super::{port, ports, reply};
use crate::testpmd::prompt::refusal::{Outcome, Refusal};
use crate::testpmd::prompt::syntax::Words;
use crate::testpmd::session::Session;

pub fn mode(session: &mut Session<'_>, words: &Words<'_>) -> Outcome {
    Ok(session.configure(&ports(session, words)?, |port| {
        let filter = &mut port.filter;
        *(if words.has("promisc") { &mut filter.promiscuous } else { &mut filter.all_multicast }) =
            words.has("on");
    })?)
}

pub fn address(session: &mut Session<'_>, words: &Words<'_>) -> Outcome {
    let (port, mac) = (port(session, words)?, words.value::<MacAddr>("MAC")?);
    let refuse = |reason: &dyn std::fmt::Display| {
        Refusal::new("mac_addr_cmd error: (Invalid argument)", reason).at(words.span("MAC"))
    };
    if mac == MacAddr::default() || (mac.is_multicast() && words.has("set")) {
        return Err(refuse(&"expected a unicast address that is not all zeros"));
    }
    let is_own = mac == port.info().mac;
    if is_own && words.has("remove") {
        return Err(refuse(&"this is the port's own address; change it with `mac_addr set`"));
    }
    let changed = session.configure(&[port], |port| {
        port.filter.macs.remove(&mac);
        port.filter.macs.extend((words.has("add") && !is_own).then_some(mac));
        port.filter.mac = words.has("set").then_some(mac).or(port.filter.mac);
    });
    changed.map_err(|error| refuse(&error))
}

pub fn group(session: &mut Session<'_>, words: &Words<'_>) -> Outcome {
    let (port, mac, adds) =
        (port(session, words)?, words.value::<MacAddr>("MAC")?, words.has("add"));
    let refuse =
        |headline: String, advice: &str| Err(Refusal::new(headline, advice).at(words.span("MAC")));
    let listed = format!("`show port {} mcast_macs` lists the groups", port.id());
    match (mac.is_multicast(), port.info().config.filter.macs.contains(&mac), adds) {
        (false, ..) => refuse(
            format!("Invalid multicast addr {mac}"),
            "expected an address whose first byte is odd",
        ),
        (_, true, true) => refuse("multicast address already filtered by port".to_owned(), &listed),
        (_, false, false) => {
            refuse(format!("multicast address not filtered by port {}", port.id()), &listed)
        }
        _ => Ok(session.configure(&[port], |port| {
            port.filter.macs.remove(&mac);
            port.filter.macs.extend(adds.then_some(mac));
        })?),
    }
}

pub fn show(session: &mut Session<'_>, words: &Words<'_>) -> Outcome {
    let (info, groups) = (port(session, words)?.info(), words.has("mcast_macs"));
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

pub fn strip(session: &mut Session<'_>, words: &Words<'_>) -> Outcome {
    Ok(session.configure(&[port(session, words)?], |port| port.strip_vlan = words.has("on"))?)
}

pub fn vlan_filter(session: &mut Session<'_>, words: &Words<'_>) -> Outcome {
    let port = port(session, words)?;
    let mut vlans = session.memory.entry(port.id()).or_default().vlans.clone();
    // VLAN 0 stands for the untagged frames.
    vlans.insert(0);
    vlans.retain(|_| words.has("on"));
    Ok(session.configure(&[port], |port| port.filter.vlans.clone_from(&vlans))?)
}

pub fn vlan(session: &mut Session<'_>, words: &Words<'_>) -> Outcome {
    let (port, vlan) = (port(session, words)?, super::vlan_id(words)?.unwrap_or(0));
    let (id, mut vlans) = (port.id(), port.info().config.filter.vlans);
    if vlans.is_empty() {
        let advice = format!("type `vlan set filter on {id}` first");
        return Err(Refusal::new(format!("Port {id}: VLAN-filtering disabled"), advice)
            .at(words.span("PORT")));
    }
    vlans.remove(&vlan);
    vlans.extend(words.has("add").then_some(vlan).into_iter().chain([0]));
    session.configure(&[port], |port| port.filter.vlans.clone_from(&vlans))?;
    session.memory.entry(id).or_default().vlans = vlans;
    Ok(())
}
