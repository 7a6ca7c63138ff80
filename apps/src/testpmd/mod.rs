//! `pollmode testpmd`: DPDK's test application, flag for flag.

mod azure;
mod bonds;
pub mod cli;
mod display;
mod dump;
mod forwarding;
#[cfg(test)]
pub mod fuzz;
mod json;
mod offloads;
mod port_record;
mod probe;
mod prompt;
mod queue;
mod session;
mod settings;
mod setup;
mod split;
mod streams;
mod watch;

use cli::{AppFlags, EalFlags};
use pollmode::{Error, Port, Result, Runtime};
use port_record::PortRecord;
use prompt::CommandFiles;
use session::Session;
use setup::{Setup, takes_commands};

use crate::console;
use crate::result_file::ResultFile;
use crate::signals::Interruption;

pub fn run(eal: &EalFlags, mut flags: AppFlags, interruption: &Interruption) -> Result<()> {
    log::set_max_level(eal.log_level());
    let setup = Setup::new(eal, &flags);
    if let (Ok(setup), false) = (&setup, flags.dump_config) {
        console::leave_stdout_to_captures(&setup.plan);
    }
    if eal.announce_version {
        console::print(concat!("pollmode ", env!("CARGO_PKG_VERSION"), "\n"));
    }
    let Setup { settings, plan, main_lcore } = setup?;
    if plan.reads_standard_input() {
        if flags.interactive {
            let both = Error::config("a port and the prompt would both read standard input");
            return Err(both.with_remedy("name a file, or give --cmdline-file in place of -i"));
        }
        // The end of standard input ends the run, once the capture read from it has been forwarded.
        flags.exit_on_eof |= flags.duration.is_none() && flags.stats_period == 0;
    }
    if flags.dump_config {
        return console::print_result(dump::toml(plan.config(), &settings, &flags)?);
    }
    pollmode::pin_current_thread(&main_lcore.cpus)?;

    let scripts = CommandFiles::read(&flags)?;
    let mut session = Session::new(&flags, interruption, Runtime::open(plan)?, settings);
    if scripts.is_empty() {
        watch::drain(&session)?;
    }
    let json = flags.json.as_deref().map(|path| ResultFile::open(path, "--json")).transpose()?;
    if let Some(mode) = flags.forward_mode {
        console::print(format_args!("Set {mode} packet forwarding mode\n"));
    }
    console::print(display::pools(&session.runtime));
    if flags.interactive {
        console::print("Interactive-mode selected\n");
    }
    if !flags.disable_device_start {
        session.start_ports(&session.ports())?;
    }

    let ran = scripts.run(&mut session).and_then(|()| run_until_done(&mut session));
    let result = session.stop_forwarding().and(ran).and(session.failure.take().map_or(Ok(()), Err));

    let open = session.ports();
    // A port's failure is the cause of any stall or loss.
    let result = close(session.runtime, &open).and(result);
    let result = result.and(session.drain.map_or(Ok(()), |drain| drain.check_for_loss()));
    let mut ports = session.closed;
    ports.extend(open.iter().map(PortRecord::of));
    ports.sort_by_key(|port| port.id);
    let written = json.map_or(Ok(()), |file| {
        file.write(json::report(&ports, &session.summary, result.as_ref().err()))
    });
    console::print(format_args!("\n{}Bye...\n", display::drop_ledger(&ports)));
    result.and(written)
}

fn run_until_done(session: &mut Session<'_>) -> Result<()> {
    let flags = session.flags;
    // After a signal, the commands may have run only in part.
    if session.interruption.is_requested() && takes_commands(flags) {
        return Ok(());
    }
    if session.has_quit {
        return session.begin_outputs();
    }
    if flags.interactive {
        session.begin_outputs()?;
        if flags.auto_start {
            console::print("Start automatic packet forwarding\n");
            prompt::execute(session, b"start");
        }
        return prompt::interact(session);
    }
    if session.forwarding.is_some() {
        return watch::wait(session);
    }
    if session.are_all_started() {
        console::print("No commandline core given, start packet forwarding\n");
        session.start_forwarding(flags.tx_first.into())?;
    } else if flags.disable_device_start {
        log::warn!("Not all ports were started");
        session.begin_outputs()?;
    } else {
        return Err(Error::config("not all ports were started, so nothing would be forwarded")
            .with_remedy("end the commands with `port start all`"));
    }
    watch::wait(session)
}

fn close(runtime: Runtime, ports: &[Port]) -> Result<()> {
    for port in ports {
        port.stop();
        console::print(format_args!("\nStopping port {}...\nStopping ports...\nDone\n", port.id()));
    }
    let result = runtime.close();
    for port in ports.iter().map(Port::id) {
        console::print(format_args!(
            "\nShutting down port {port}...\nClosing ports...\nPort {port} is closed\nDone\n"
        ));
    }
    result
}
