//! Each member's role, from its link, its partner and the bond's mode.

use std::sync::MutexGuard;
use std::time::Instant;

use super::lacp;
use super::member::Member;
use super::options::{Mode, Options};
use super::roles::{Members, Roles, first_of, set_of};
use crate::driver::MemberState;
use crate::header::MacAddr;
use crate::logging;

type Locked<'a> = MutexGuard<'a, Member>;

pub(super) fn follow_links(members: &mut [Locked<'_>], options: &Options, now: Instant) {
    for member in members.iter_mut() {
        let (status, changes) = (member.status(), member.link.changes);
        let has_carrier = status.link_up && member.is_started;
        member.speed = status.link_speed;
        member.link.follow(has_carrier, options, now);
        member.link.is_usable &= member.is_started;
        if member.link.changes != changes {
            let what = if has_carrier { "up" } else { "down" };
            logging::info!("the link of the member {} is {what}", member.plan.name);
        }
        let is_stalled = has_carrier && member.sent.is_any_stalled();
        match (std::mem::replace(&mut member.is_stalled, is_stalled), is_stalled) {
            (false, true) => {
                logging::warn!("the member {} has a link, but takes no packets", member.plan.name);
            }
            (true, false) if has_carrier => {
                logging::info!("the member {} takes packets again", member.plan.name);
            }
            _ => {}
        }
    }
    // A link that may flap is better than none.
    if !members.iter().any(|member| member.link.is_usable) {
        let returning = members.iter_mut().filter(|member| member.link.has_carrier);
        returning.take(1).for_each(|member| member.link.is_usable = true);
    }
}

/// Runs one step of LACP. Returns the frames to send, each with its member.
pub(super) fn run_lacp(
    members: &mut [Locked<'_>],
    options: &Options,
    system: MacAddr,
    has_unread: bool,
    now: Instant,
) -> Vec<(usize, Vec<u8>)> {
    let mut frames = Vec::new();
    for (position, member) in members.iter_mut().enumerate() {
        let may_have_lost = member.has_missed_more() || has_unread;
        let Member { lacp, inbox, link, own_mac, plan, hears_itself, .. } = &mut **member;
        lacp.configure(system, options.is_lacp_fast, now);
        lacp.set_enabled(link.is_usable, now);
        while let Some(message) = inbox.pop() {
            if message.is_from(system) && !std::mem::replace(hears_itself, true) {
                logging::warn!(
                    "the member {} hears LACPDUs from its own bond's address; check its cable, or give one end another `mac`",
                    plan.name
                );
            }
            frames.extend(lacp.receive(&message, *own_mac, now).map(|reply| (position, reply)));
        }
        lacp.run_timer(may_have_lost, now);
    }
    let (leaving, staying): (Vec<_>, Vec<_>) = members.iter_mut().partition(|it| it.is_leaving);
    leaving.into_iter().for_each(|member| member.lacp.set_selected(false));
    let mut ports: Vec<_> = staying.into_iter().map(|it| (it.speed, &mut it.lacp)).collect();
    lacp::select(&mut ports, options.agg_mode);
    for (position, member) in members.iter_mut().enumerate() {
        let source = member.own_mac;
        frames.extend(member.lacp.transmit(source, now).map(|frame| (position, frame)));
    }
    frames
}

/// The roles that follow the `old` ones.
pub(super) fn roles(members: &mut [Locked<'_>], options: &Options, old: Roles) -> Roles {
    let those = |test: fn(&Member) -> bool| set_of(members.iter().map(|member| test(member)));
    let usable = those(|member| member.link.is_usable);
    // What a member had received when it lost its link is still delivered.
    let draining = old.collecting & those(|member| !member.link.has_carrier);
    let (roles, active) = match options.mode {
        Mode::ActiveBackup => {
            let primary = options.primary.map_or(0, |position| 1 << position);
            let last = those(|member| member.was_active);
            let choose = |among: Members| {
                [primary, old.distributing, last, usable].map(|set| set & usable & among)
            };
            let choices = [!those(|member| member.is_stalled), usable].map(choose);
            let active = choices.into_iter().flatten().find(|&set| set != 0).map_or(0, first_of);
            let roles =
                Roles { ready: usable, distributing: active, collecting: active | draining };
            (roles, if active == 0 { last } else { active })
        }
        Mode::Lacp => {
            let distributing = those(|member| member.lacp.is_distributing());
            // The partner may send as soon as it hears that a member is selected, and until it hears that it leaves.
            let leaving = old.collecting & those(|member| member.is_leaving);
            let collecting = those(|member| member.lacp.is_selected()) | draining | leaving;
            (Roles { ready: distributing, distributing, collecting }, 0)
        }
        _ => (Roles { ready: usable, distributing: usable, collecting: Members::MAX }, 0),
    };
    members.iter_mut().zip(0..).for_each(|(member, nth)| member.was_active = active == 1 << nth);
    roles
}

pub(super) fn state_of(
    member: &Member,
    position: usize,
    options: &Options,
    roles: Roles,
) -> MemberState {
    let is_in = |set: Members| set & 1 << position != 0;
    let (link, lacp) = (&member.link, &member.lacp);
    match options.mode {
        _ if member.failure.is_some() => MemberState::Failed,
        _ if member.is_stalled => MemberState::Stalled,
        _ if is_in(roles.distributing) => MemberState::Active,
        _ if !link.has_carrier => MemberState::Down,
        _ if !link.is_usable => MemberState::Returning,
        Mode::Lacp if lacp.partner().is_none() || lacp.is_selected() => MemberState::Negotiating,
        Mode::Lacp => MemberState::Standby,
        _ if is_in(roles.ready) => MemberState::Standby,
        // A worker has just found its link down.
        _ => MemberState::Down,
    }
}
