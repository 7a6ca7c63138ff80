//! What a bond needs, from what its members do.

use super::member_tx::{OWN_FRAMES, STAGED};
use super::options::{Mode, Options};
use super::receive::DISCARD_BURST;
use crate::base::error::refuse;
use crate::driver::{Backing, BufferNeeds, MemberPlan, Needs};
use crate::{PortConfig, Result, Rss};

/// The settings that each member gets. LACP needs both directions, whichever the port uses.
pub(super) fn member_config(options: &Options, port: &PortConfig) -> PortConfig {
    let least = u16::from(options.mode == Mode::Lacp);
    PortConfig {
        rx_queues: port.rx_queues.max(least),
        tx_queues: port.tx_queues.max(least),
        rss: if port.rx_queues < least { Rss::Off } else { port.rss.clone() },
        ..port.clone()
    }
}

pub(super) fn of_member(member: &MemberPlan, config: &PortConfig) -> Result<Needs> {
    member.driver.needs(&member.args, config).map_err(|error| error.about(&member.name))
}

pub(super) fn of_bond(
    options: &Options,
    members: &[MemberPlan],
    port: &PortConfig,
) -> Result<Needs> {
    let config = member_config(options, port);
    let each = members.iter().map(|member| of_member(member, &config));
    let each = each.collect::<Result<Vec<_>>>()?;
    if each.is_empty() {
        return Ok(Needs::queues(0, port.tx_queues));
    }
    let sum = |of: fn(&Needs) -> usize| each.iter().map(of).sum::<usize>();
    let most = |of: fn(&Needs) -> usize| each.iter().map(of).max().unwrap_or(0);
    let receivers = || each.iter().filter(|needs| needs.rx_queues > 0);

    // Unless all have as many queues, one queue takes from them all and feeds the software parent.
    let first = receivers().next().map_or(0, |needs| needs.rx_queues);
    let are_alike = receivers().all(|needs| needs.rx_queues == first);
    let rx_queues = if port.rx_queues == 0 {
        0
    } else if are_alike {
        first
    } else {
        1
    };
    let senders = each.iter().map(|needs| needs.tx_queues).filter(|&count| count > 0);
    let tx_queues = senders.min().filter(|_| port.tx_queues > 0).unwrap_or(0);

    // Each kind of card has a symmetric hash of its own.
    let is_symmetric = matches!(&port.rss, Rss::Toeplitz(rss) if rss.symmetric);
    let hash_alike = members.iter().zip(&each).all(|(member, needs)| {
        member.driver.name() == members[0].driver.name()
            && needs.symmetric_queues == each[0].symmetric_queues
    });

    let tx_packets =
        sum(|needs| needs.tx_packets) + members.len() * usize::from(tx_queues) * STAGED;
    let own_packets = match options.mode {
        Mode::Broadcast => tx_packets,
        Mode::Lacp => usize::from(rx_queues) * port.effective_rx_depth(),
        _ => 0,
    } + members.len() * OWN_FRAMES
        + usize::from(rx_queues.max(1)) * DISCARD_BURST;
    Ok(Needs {
        follows_rss: are_alike
            && receivers().all(|needs| needs.follows_rss)
            && (hash_alike || !is_symmetric),
        symmetric_queues: each[0].symmetric_queues,
        annotates: each.iter().all(|needs| needs.annotates),
        omits_hash: each.iter().any(|needs| needs.omits_hash),
        negotiates: each.iter().any(|needs| needs.negotiates),
        rx_packets: sum(|needs| needs.rx_packets) + own_packets,
        tx_packets,
        usual_frame: most(|needs| needs.usual_frame),
        longest_frame: most(|needs| needs.longest_frame),
        rx_wake_fds: sum(|needs| usize::from(needs.rx_queues) + needs.rx_wake_fds),
        is_internal: each.iter().all(|needs| needs.is_internal),
        maps_peer_memory: each.iter().any(|needs| needs.maps_peer_memory),
        is_paired_ring: each.iter().all(|needs| needs.is_paired_ring),
        buffers: common_buffers(members, &each)?,
        ..Needs::queues(rx_queues, tx_queues)
    })
}

/// The one pool that suits them all.
fn common_buffers(members: &[MemberPlan], each: &[Needs]) -> Result<BufferNeeds> {
    let mut common = BufferNeeds::default();
    for (member, Needs { buffers, .. }) in members.iter().zip(each) {
        let backing = Some(buffers.backing).filter(|&it| it != Backing::Private);
        let clashes = backing.is_some_and(|it| ![it, Backing::Private].contains(&common.backing))
            || buffers.stride.zip(common.stride).is_some_and(|(one, other)| one != other);
        if clashes {
            let cause = format!("`{}` needs other buffers than the members before it", member.name);
            return refuse(cause, "bond devices of one driver, with like arguments");
        }
        common = BufferNeeds {
            backing: backing.unwrap_or(common.backing),
            stride: buffers.stride.or(common.stride),
            headroom: buffers.headroom.max(common.headroom),
        };
    }
    Ok(common)
}
