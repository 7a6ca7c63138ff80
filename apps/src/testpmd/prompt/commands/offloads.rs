//! Offloads by name, buffer split, checksums and segmentation.

use itertools::Itertools;
use pollmode::Port;

use super::{Arguments, CommandError, CommandResult, Session, port, queue, reply, stopped_port};
use crate::testpmd::display::{self, on_off};
use crate::testpmd::offloads::{CHECKSUMS, RX, RX_QUEUE, RxOffloads};

pub fn show(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    let (port, only_enabled) = (port(session, args)?, args.has("configuration"));
    reply(if args.has("rx_offload") {
        display::rx_offloads(port.id(), &session.rx_offloads(&port), only_enabled)
    } else {
        display::tx_offloads(&port, &session.settings, only_enabled)
    })
}

pub fn receive(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    let (port, is_on) = (stopped_port(session, args)?, args.has("on"));
    match RX
        .iter()
        .find(|(name, _)| *name == args.text("RX_OFFLOAD"))
        .and_then(|(_, switch)| *switch)
    {
        Some(switch) => change(session, &port, |offloads| *switch(offloads) = is_on),
        None if is_on => Ok(()),
        None => {
            Err(args.wrong("off", "a long frame is always chained; lower the MTU to refuse those"))
        }
    }
}

/// Changes the receive offloads of `port`, under traffic too.
pub fn change(
    session: &mut Session<'_>,
    port: &Port,
    change: impl FnOnce(&mut RxOffloads),
) -> CommandResult {
    let mut offloads = session.rx_offloads(port);
    change(&mut offloads);
    let RxOffloads { port: mut config, filters_vlans, splits } = offloads;
    // VLAN 0 stands for the untagged frames.
    let listed = session.port_states.entry(port.id()).or_default().vlans.iter().copied().chain([0]);
    config.filter.vlans = listed.filter(|_| filters_vlans).collect();
    session.configure(std::slice::from_ref(port), |port| port.clone_from(&config))?;
    session.port_states.entry(port.id()).or_default().splits = Some(splits);
    Ok(())
}

pub fn receive_on_queue(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    let port = stopped_port(session, args)?;
    let queue = queue(&port, args)?;
    let Some((_, switch)) = RX_QUEUE.iter().find(|(name, _)| *name == args.text("RX_OFFLOAD"))
    else {
        let advice =
            format!("that one is for a whole port; use `port config {} rx_offload`", port.id());
        return Err(CommandError::new("Error: the offload cannot be set for one queue", advice)
            .at(args.span("RX_OFFLOAD")));
    };
    change(session, &port, |offloads| {
        *switch(offloads.port.rx_queue_offloads.entry(queue).or_default()) = args.has("on");
    })
}

pub fn transmit(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    let port = stopped_port(session, args)?;
    let Some((.., switch)) = CHECKSUMS.iter().find(|(name, ..)| *name == args.text("TX_OFFLOAD"))
    else {
        return if args.has("on") {
            Ok(())
        } else {
            Err(args.wrong("off", "a port always takes chains"))
        };
    };
    let settings = &mut session.settings;
    if args.has("QUEUE") {
        let queue = pollmode::QueueId::new(port.id(), queue(&port, args)?);
        let mut own = settings.csum(queue);
        *switch(&mut own) = args.has("on");
        settings.queue_csums.insert(queue, own);
    } else {
        settings.change_csum(port.id(), |csum| *switch(csum) = args.has("on"));
    }
    Ok(())
}

pub fn segments(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    session.settings.split.lengths =
        crate::values::sizes(args.text("SIZES")).map_err(|error| args.wrong("SIZES", error))?.0;
    Ok(())
}

pub fn show_segments(session: &mut Session<'_>, _: &Arguments<'_>) -> CommandResult {
    let lengths = &session.settings.split.lengths;
    reply(format_args!(
        "Number of segments: {}\nSegment sizes: {}\n",
        lengths.len(),
        lengths.iter().join(",")
    ))
}

pub fn checksum(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    let id = if args.has("set") { stopped_port(session, args)? } else { port(session, args)? }.id();
    session.settings.change_csum(id, |csum| {
        for (.., switch) in CHECKSUMS.iter().filter(|(_, name, _)| args.has(name)) {
            *switch(csum) = args.has("hw");
        }
        if args.has("parse-tunnel") {
            csum.parses_tunnels = args.has("on");
        }
    });
    let mut csum = session.settings.output(id).csum;
    let mut text = format!("Parse tunnel is {}\n", on_off(csum.parses_tunnels));
    let titles = ["IP", "UDP", "TCP", "SCTP", "Outer-Ip", "Outer-Udp"];
    text.extend(titles.iter().zip(CHECKSUMS).map(|(title, (.., switch))| {
        format!("{title} checksum offload is {}\n", if *switch(&mut csum) { "hw" } else { "sw" })
    }));
    reply(text)
}

pub fn checksum_addresses(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    let id = port(session, args)?.id();
    session.settings.change_csum(id, |csum| csum.keeps_addresses = args.has("off"));
    super::forwarding::note_delay(session);
    Ok(())
}

pub fn segmentation(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    let (asked, in_tunnels) = (args.numbers("MSS").next(), args.has("tunnel_tso"));
    let id = if asked.is_some() { stopped_port(session, args)? } else { port(session, args)? }.id();
    session.settings.change_csum(id, |csum| {
        let size = if in_tunnels { &mut csum.tunnel_segment_size } else { &mut csum.segment_size };
        *size = asked.map_or(*size, |asked| asked as u16);
    });
    let csum = session.settings.output(id).csum;
    match (in_tunnels, csum.segment_size, csum.tunnel_segment_size) {
        (false, 0, _) => reply("TSO and UFO for non-tunneled packets is disabled\n"),
        (false, size, _) => {
            reply(format_args!("segment size for non-tunneled packets is {size}\n"))
        }
        (true, _, 0) => reply("TSO for tunneled packets is disabled\n"),
        (true, _, size) => {
            let advice = if csum.parses_tunnels {
                ""
            } else {
                "Warning: csum parse_tunnel must be set so that tunneled packets are recognized\n"
            };
            reply(format_args!("TSO segment size for tunneled packets is {size}\n{advice}"))
        }
    }
}

/// Tunnels are known by their standard ports alone.
pub fn vxlan_port(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    const STANDARD: u16 = pollmode::header::tunnel_port::VXLAN;
    port(session, args)?;
    if args.has("add") && args.number("N") == u64::from(STANDARD) {
        return Ok(());
    }
    let advice = format!("VXLAN is always known by port {STANDARD}, and by no other");
    Err(CommandError::new("udp tunneling add error: (Operation not supported)", advice)
        .at(args.span("N")))
}
