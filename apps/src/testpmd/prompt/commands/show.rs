//! Statistics and descriptions.

use itertools::Itertools;
use pollmode::Port;

use super::{Arguments, CommandResult, Session, port, ports, queues, reply};
use crate::console;
use crate::testpmd::display;
use crate::testpmd::forwarding::Summary;

pub fn stats(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    reply(ports(session, args)?.iter().map(|port| session.stats_block(port)).collect::<String>())
}

pub fn extended_stats(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    let block =
        |port: &Port| display::extended_stats(port.id(), &session.stats(port), session.hides_zeros);
    reply(ports(session, args)?.iter().map(block).collect::<String>())
}

pub fn clear_stats(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    for port in ports(session, args)? {
        let state = session.port_states.entry(port.id()).or_default();
        (state.cleared_at, state.last_shown) = (port.stats(), None);
        if args.has("stats") {
            console::print(format_args!("\n  NIC statistics for port {} cleared\n", port.id()));
        }
    }
    Ok(())
}

pub fn hide_zeros(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    session.hides_zeros = args.has("on");
    reply("")
}

pub fn forward_stats(session: &mut Session<'_>, _: &Arguments<'_>) -> CommandResult {
    reply(match &session.forwarding {
        Some(forwarding) => display::forward_stats(&forwarding.so_far(&session.runtime)?),
        None => display::forward_stats(&session.summary),
    })
}

pub fn clear_forward_stats(session: &mut Session<'_>, _: &Arguments<'_>) -> CommandResult {
    session.summary = Summary::empty(&session.settings);
    let Some(forwarding) = &mut session.forwarding else { return Ok(()) };
    Ok(forwarding.clear(&session.runtime)?)
}

pub fn port_info(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    reply(ports(session, args)?.iter().map(display::port_info).collect::<String>())
}

pub fn port_summary(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    reply(display::port_summary(&ports(session, args)?, session.ports().len()))
}

pub fn queue_info(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    let port = port(session, args)?;
    let queue = queues::named(&port, args)?;
    let is_deferred = session.port_states.entry(port.id()).or_default().deferred.contains(&queue);
    reply(display::queue_info(&session.runtime, &port, queue, is_deferred))
}

pub fn config(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    let (settings, runtime) = (&session.settings, &session.runtime);
    if args.has("fwd") {
        reply(display::streams(settings, runtime))
    } else if args.has("rxtx") {
        reply(display::queues(settings, runtime))
    } else if args.has("cores") {
        let ids = settings.lcores.listed.iter().map(|lcore| format!(" {:2}", lcore.id)).join("");
        reply(format_args!("List of forwarding lcores:{ids}\n"))
    } else {
        let segments = &settings.frames.segments;
        let (count, sizes) = (segments.len(), segments.iter().join(","));
        reply(format_args!(
            "Number of segments: {count}\nSegment sizes: {sizes}\nSplit packet: off\n"
        ))
    }
}
