//! The life cycle of ports, and the settings that need a restart.

use pollmode::{DeviceSpec, Error, Phase, Port, PortConfig, PortId, Rss};

use super::{Arguments, CommandError, CommandResult, Session, port, ports, reply};
use crate::console;
use crate::testpmd::bonds;
use crate::testpmd::port_record::PortRecord;
use crate::testpmd::settings::{FRAMING, Settings};

pub fn start(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    let ports = ports(session, args)?;
    Ok(session.start_ports(&ports)?)
}

/// Runs `act` on each port. As in DPDK, a failure does not stop the others, and `ending` is always printed.
fn each(
    ports: &[Port],
    ending: &str,
    mut act: impl FnMut(&Port) -> CommandResult,
) -> CommandResult {
    let errors: Vec<_> = ports.iter().filter_map(|port| act(port).err()).collect();
    for error in &errors {
        console::print(error.explain("", None));
    }
    console::print(ending);
    errors.into_iter().next().map_or(Ok(()), |first| Err(first.already_shown()))
}

pub fn stop(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    let ports = ports(session, args)?;
    let forwarding = session.started().map_or(&[][..], |settings| settings.ports.chosen());
    let ending = if session.flags.disable_link_check {
        "Done\n"
    } else {
        "Checking link statuses...\nDone\n"
    };
    console::print("Stopping ports...\n");
    each(&ports, ending, |port| {
        if forwarding.contains(&port.id()) {
            let headline =
                format!("Please remove port {} from forwarding configuration.", port.id());
            return Err(CommandError::new(headline, "it is forwarding; type `stop` first"));
        }
        let flushes = port.info().phase != Phase::Stopped && !session.flags.disable_flow_flush;
        port.stop();
        if flushes {
            port.clear_rules();
        }
        Ok(())
    })
}

pub fn close(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    let ports = ports(session, args)?;
    console::print("Closing ports...\n");
    each(&ports, "Done\n", |port| {
        require_stopped(std::slice::from_ref(port), |id| {
            format!("Cannot close started device (port {id})")
        })?;
        close_port(session, port)
    })
}

pub fn detach(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    let port = port(session, args)?;
    require_stopped(std::slice::from_ref(&port), |_| "Port not stopped".to_owned())?;
    console::print("Removing a device...\n");
    close_port(session, &port)?;
    reply(format_args!("Device is detached\nNow total ports is {}\nDone\n", session.ports().len()))
}

fn require_stopped(ports: &[Port], headline: impl Fn(usize) -> String) -> CommandResult {
    let started = ports.iter().find(|port| port.info().phase != Phase::Stopped).map(Port::id);
    started.map_or(Ok(()), |id| {
        Err(CommandError::new(headline(id), format!("port {id} is started; type `port stop {id}`")))
    })
}

fn close_port(session: &mut Session<'_>, port: &Port) -> CommandResult {
    let (mut result, id) = (port.close(), port.id());
    // As in DPDK, a bond's members are closed with it.
    for member in port.bond().iter().flat_map(|bond| &bond.members) {
        let holder = bonds::holder_of(&session.runtime, &member.name);
        result = result.and(holder.map_or(Ok(()), Port::close));
    }
    session.settings.ports.remove(&id);
    session.settings.outputs.remove(&id);
    session.settings.queue_csums.retain(|queue, _| queue.port != id);
    session.port_states.remove(&id);
    session.closed.push(PortRecord::of(port));
    console::print(format_args!("Port {id} is closed\n"));
    Ok(result.inspect_err(|error| session.record_failure(error))?)
}

pub fn attach(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    let failed = |error| CommandError::new("Failed to attach port", error);
    let device: DeviceSpec = args.text("DEVICE").parse().map_err(failed)?;
    if session.settings.no_pci && device.pci_address().is_some() {
        return Err(failed(Error::config("--no-pci was given").with_remedy("start without it")));
    }
    console::print("Attaching a new port...\n");
    for device in session.runtime.config().drivers.ports_of(device).map_err(failed)? {
        let id = add(session, device).map_err(failed)?;
        console::print(format_args!(
            "Port {id} is attached. Now total ports is {}\n",
            session.ports().len()
        ));
    }
    reply("Done\n")
}

/// Opens `device` as a stopped port, and has it forward if all others do.
pub(super) fn add(session: &mut Session<'_>, device: DeviceSpec) -> pollmode::Result<PortId> {
    let id = session.runtime.attach(device, session.settings.port.clone())?;
    session.settings.ports.add(id);
    // If this fails, the port keeps a pool of its own, which works too.
    if session.started().is_none()
        && session.apply(session.runtime.config(), session.settings.clone()).is_err()
    {
        log::debug!("port {id} cannot share a pool");
    }
    Ok(id)
}

pub fn reset(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    let ports = ports(session, args)?;
    require_stopped(&ports, |_| "Can not reset port(s), please stop port(s) first.".to_owned())?;
    console::print("Resetting ports...\n");
    each(&ports, "Done\n", |port| Ok(session.runtime.reset(port)?))
}

fn require_all_stopped(session: &Session<'_>) -> CommandResult {
    require_stopped(&session.ports(), |_| "Please stop all ports first".to_owned())
}

pub fn queues(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    require_all_stopped(session)?;
    let count = args.number("N") as u16;
    let depth = (count > 0).then_some(count.into());
    let change = |port: &mut PortConfig| {
        let is_rx = args.has("rxq") || args.has("rxd");
        if is_rx { &mut port.rx_queue_depths } else { &mut port.tx_queue_depths }.clear();
        match ["rxq", "txq", "rxd"].map(|name| args.has(name)) {
            [true, ..] => {
                // The redirection table refers to the old queues.
                if let (Rss::Toeplitz(rss), true) = (&mut port.rss, port.rx_queues != count) {
                    rss.table = None;
                }
                port.rx_queues = count;
            }
            [_, true, _] => port.tx_queues = count,
            [.., true] => port.rx_depth = depth,
            _ => port.tx_depth = depth,
        }
    };
    session.configure_all(change).map_err(|error| args.wrong("N", error))
}

pub fn burst(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    require_all_stopped(session)?;
    let settings = Settings { burst: args.number("BURST") as usize, ..session.settings.clone() };
    session.apply(session.runtime.config(), settings).map_err(|error| args.wrong("BURST", error))
}

pub fn longest_frame(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    require_all_stopped(session)?;
    let mtu = args.number("LENGTH") as u16 - FRAMING;
    session.configure_all(|port| port.mtu = Some(mtu)).map_err(|error| args.wrong("LENGTH", error))
}

pub fn mtu(session: &mut Session<'_>, args: &Arguments<'_>) -> CommandResult {
    let changed =
        session.configure(&[port(session, args)?], |port| port.mtu = Some(args.number("N") as u16));
    changed.map_err(|error| CommandError::new("Set MTU failed", error).at(args.span("N")))
}
