//! `pollmode testpmd`: DPDK's test application, flag for flag.

mod cli;
mod display;
mod forwarding;
mod json;
mod setup;
mod streams;
mod watch;

use std::ffi::OsString;

use forwarding::{Forwarding, Summary};
use json::JsonFile;
use pollmode::{Port, Result, Runtime};
use setup::Setup;
use watch::Watch;

use crate::signals::Interruption;
use crate::{Failure, console};

pub fn run(arguments: &[OsString]) -> Result<(), Failure> {
    let interruption = Interruption::catch()?;
    let (eal, flags) = cli::parse(arguments)?;
    console::start_log(eal.log_level());
    if eal.announce_version {
        console::print(concat!("pollmode ", env!("CARGO_PKG_VERSION"), "\n"));
    }
    let setup = Setup::new(&eal, flags)?;
    pollmode::pin_current_thread(&setup.main_lcore.cpus)?;

    // All that can be refused comes before the ports start, which is when files are overwritten.
    let runtime = Runtime::open(setup.plan.clone())?;
    let mut watch = Watch::new(&setup, &runtime, &interruption)?;
    let json = setup.flags.json.as_deref().map(JsonFile::open).transpose()?;
    if let Some(mode) = setup.flags.forward_mode {
        console::print(format_args!("Set {mode} packet forwarding mode\n"));
    }
    console::print(display::pools(&runtime));

    let (summary, verdict) = if setup.flags.disable_device_start {
        log::warn!("Not all ports were started");
        (Summary::default(), watch.wait(None))
    } else {
        start_ports(&setup, &runtime, &interruption)?;
        forward(&setup, &runtime, &mut watch)?
    };

    let ports = runtime.ports().to_vec();
    let verdict = verdict.and(close(runtime));
    let written =
        json.map_or(Ok(()), |json| json.write(&setup, &ports, &summary, verdict.as_ref().err()));
    console::print(format_args!("\n{}Bye...\n", display::drop_ledger(&ports)));
    Ok(verdict.and(written)?)
}

fn start_ports(setup: &Setup, runtime: &Runtime, interruption: &Interruption) -> Result<()> {
    runtime.ports().iter().try_for_each(Port::start)?;
    console::print(display::ports(runtime));
    if !setup.flags.disable_link_check {
        console::print("Checking link statuses...\n");
        watch::wait_for_links(runtime, interruption);
        console::print(display::links(runtime));
    }
    Ok(())
}

/// Forwards until the end. Once that has started there are totals, whatever the verdict.
fn forward(
    setup: &Setup,
    runtime: &Runtime,
    watch: &mut Watch<'_>,
) -> Result<(Summary, Result<()>)> {
    console::print("No commandline core given, start packet forwarding\n");
    console::print(display::forwarding(setup, runtime));
    let forwarding = Forwarding::start(setup, runtime)?;
    let waited = watch.wait(Some(&forwarding.workers));
    let (summary, stopped) = forwarding.stop(runtime);
    console::print("Telling cores to stop...\nWaiting for lcores to finish...\n");
    console::print(display::forward_stats(setup, &summary) + "\nDone.\n");
    Ok((summary, stopped.and(waited)))
}

fn close(runtime: Runtime) -> Result<()> {
    for port in runtime.ports() {
        port.stop();
        console::print(format_args!("\nStopping port {}...\nStopping ports...\nDone\n", port.id()));
    }
    let (count, verdict) = (runtime.ports().len(), runtime.close());
    for port in 0..count {
        console::print(format_args!(
            "\nShutting down port {port}...\nClosing ports...\nPort {port} is closed\nDone\n"
        ));
    }
    verdict
}
