//! `show bonding config`.

use itertools::Itertools;
use pollmode::Runtime;
use pollmode::driver::{BondStatus, MemberState, MemberStatus};

use super::add_line;
use crate::testpmd::bonds;

pub fn bond_config(runtime: &Runtime, bond: &BondStatus) -> String {
    let id = |member: &MemberStatus| {
        bonds::holder_of(runtime, &member.name)
            .map_or(member.name.clone(), |it| it.id().to_string())
    };
    let mode = match bond.mode {
        "round-robin" => "ROUND_ROBIN(0)",
        "active-backup" => "ACTIVE_BACKUP(1)",
        "balance" => "BALANCE(2)",
        "broadcast" => "BROADCAST(3)",
        _ => "8023AD(4)",
    };
    let mut text = format!("  - Dev basic:\n\tBonding mode: {mode}\n");
    if matches!(bond.mode, "balance" | "802.3ad") {
        add_line!(
            text,
            "\tBalance Xmit Policy: BALANCE_XMIT_POLICY_LAYER{}",
            &bond.xmit_policy[1..]
        );
    }
    if bond.mode == "802.3ad" {
        add_line!(text, "\tIEEE802.3AD Aggregator Mode: {}", bond.agg_mode);
    }
    // DPDK calls a member active if it has a link.
    let has_link = |member: &&MemberStatus| {
        matches!(
            member.state,
            MemberState::Active
                | MemberState::Standby
                | MemberState::Negotiating
                | MemberState::Stalled
        )
    };
    let lists = [
        ("Members", bond.members.iter().map(id).collect_vec()),
        ("Active Members", bond.members.iter().filter(has_link).map(id).collect()),
    ];
    for (label, ids) in lists {
        let count = if ids.is_empty() { String::new() } else { format!(" ({})", ids.len()) };
        add_line!(text, "\t{label}{count}: [{}]", ids.join(" "));
    }
    let primary = bond.primary.map(|position| &bond.members[position]);
    if let Some(primary) = primary {
        add_line!(text, "\tUser Defined Primary: [{}]", id(primary));
    }
    let mut active =
        primary.into_iter().chain(&bond.members).filter(|it| it.state == MemberState::Active);
    if let Some(current) = active.next().or(primary).or(bond.members.first()) {
        add_line!(text, "\tCurrent Primary: [{}]", id(current));
    }
    add_line!(text, "  - Member info:");
    for member @ MemberStatus { state, partner, rx, tx, .. } in &bond.members {
        let partner = partner.map(|system| format!(", partner {system}")).unwrap_or_default();
        add_line!(
            text,
            "\tMember {}: {}{partner}, RX-packets: {}, RX-dropped: {}, TX-packets: {}, TX-dropped: {}",
            id(member),
            state.name(),
            rx.packets,
            rx.dropped,
            tx.packets,
            tx.dropped
        );
    }
    text
}
