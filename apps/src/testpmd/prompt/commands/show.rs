//! Statistics and descriptions.

use super::{port, ports, queue, reply};
use crate::console;
use crate::testpmd::display;
use crate::testpmd::forwarding::Summary;
use crate::testpmd::prompt::refusal::Outcome;
use crate::testpmd::prompt::syntax::Words;
use crate::testpmd::session::Session;

pub fn stats(session: &mut Session<'_>, words: &Words<'_>) -> Outcome {
    for port in ports(session, words)? {
        let stats = session.stats(&port);
        console::print(session.rates.block(port.id(), &stats));
    }
    Ok(())
}

pub fn extended_stats(session: &mut Session<'_>, words: &Words<'_>) -> Outcome {
    let block = |port| {
        display::extended_stats(pollmode::Port::id(port), &session.stats(port), session.hides_zeros)
    };
    reply(ports(session, words)?.iter().map(block).collect::<String>())
}

pub fn clear_stats(session: &mut Session<'_>, words: &Words<'_>) -> Outcome {
    for port in ports(session, words)? {
        session.memory.entry(port.id()).or_default().cleared_at = port.stats();
        session.rates.forget(port.id());
        if words.has("stats") {
            console::print(format_args!("\n  NIC statistics for port {} cleared\n", port.id()));
        }
    }
    Ok(())
}

pub fn hide_zeros(session: &mut Session<'_>, words: &Words<'_>) -> Outcome {
    session.hides_zeros = words.has("on");
    reply("")
}

pub fn forward_stats(session: &mut Session<'_>, _: &Words<'_>) -> Outcome {
    let running = session
        .forwarding
        .as_ref()
        .map(|forwarding| forwarding.so_far(&session.runtime))
        .transpose()?;
    reply(display::forward_stats(running.as_ref().unwrap_or(&session.summary)))
}

pub fn clear_forward_stats(session: &mut Session<'_>, _: &Words<'_>) -> Outcome {
    session.summary = Summary::empty(&session.settings);
    Ok(session
        .forwarding
        .as_mut()
        .map_or(Ok(()), |forwarding| forwarding.clear(&session.runtime))?)
}

pub fn port_info(session: &mut Session<'_>, words: &Words<'_>) -> Outcome {
    reply(ports(session, words)?.iter().map(display::port_info).collect::<String>())
}

pub fn port_summary(session: &mut Session<'_>, words: &Words<'_>) -> Outcome {
    reply(display::port_summary(&ports(session, words)?, session.ports().len()))
}

pub fn queue_info(session: &mut Session<'_>, words: &Words<'_>) -> Outcome {
    let port = port(session, words)?;
    reply(display::queue_info(&session.runtime, &port, queue(&port, words)?, words.has("rxq")))
}

pub fn offloads(session: &mut Session<'_>, words: &Words<'_>) -> Outcome {
    let port = port(session, words)?;
    reply(display::offloads(
        &port,
        session.settings.output(port.id()),
        words.has("rx_offload"),
        words.has("configuration"),
    ))
}

pub fn config(session: &mut Session<'_>, words: &Words<'_>) -> Outcome {
    let (settings, runtime) = (&session.settings, &session.runtime);
    if words.has("fwd") {
        reply(display::streams(settings, runtime))
    } else if words.has("rxtx") {
        reply(display::queues(settings, runtime))
    } else if words.has("cores") {
        let ids: Vec<_> =
            settings.lcores.listed.iter().map(|lcore| format!(" {:2}", lcore.id)).collect();
        reply(format_args!("List of forwarding lcores:{}\n", ids.concat()))
    } else {
        let sizes: Vec<_> = settings.frames.segments.iter().map(usize::to_string).collect();
        reply(format_args!(
            "Number of segments: {}\nSegment sizes: {}\nSplit packet: off\n",
            sizes.len(),
            sizes.join(",")
        ))
    }
}
