//! `pollmode run` and `pollmode check`.

pub mod app;
mod systemd;
mod watch;

use std::path::PathBuf;

use clap::Args;
use pollmode::deploy::Deployment;
use pollmode::service::control::Instance;
use pollmode::{ErrorKind, Result, Service};
use systemd::Systemd;
use watch::Watch;

use crate::signals::{CHECK_INTERVAL, Interruption};
use crate::{client, console};

#[derive(Args)]
pub struct RunOptions {
    /// The deployment
    file: PathBuf,

    /// The name that `stats`, `top`, `capture` and `reload` know it by [default: the file's]
    #[arg(long, value_name = "NAME")]
    instance: Option<String>,

    /// Reload whenever the file changes, as one that Kubernetes mounts can
    #[arg(long)]
    watch: bool,
}

#[derive(Args)]
pub struct CheckOptions {
    /// The deployment
    #[arg(required_unless_present = "schema")]
    file: Option<PathBuf>,

    /// Print the JSON schema of such files instead
    #[arg(long, conflicts_with = "file")]
    schema: bool,
}

pub fn check(options: &CheckOptions) -> Result<()> {
    let loader = app::loader();
    console::print_result(match &options.file {
        Some(file) => loader.load(file)?.to_string(),
        None => loader.schema(),
    })
}

pub fn run(options: &RunOptions) -> Result<()> {
    let interruption = Interruption::catch()?;
    let mut watch = options.watch.then(|| Watch::new(&options.file));
    let deployment = app::loader().load(&options.file)?;
    console::leave_stdout_to_captures(deployment.plan());
    let instance = claim(options, &deployment)?;
    let name = instance
        .as_ref()
        .map_or(String::new(), |instance| format!(" as instance `{}`", instance.name()));
    let plan = deployment.to_string();

    let service = Service::start(deployment)?;
    let server = instance.map(|instance| instance.serve(&service)).transpose()?;
    // Print on another thread: standard output may be a blocked pipe, which must not delay signals or the watchdog.
    let banner = format!("{plan}Forwarding{name}\n");
    let printer = std::thread::Builder::new().spawn({
        let banner = banner.clone();
        move || console::print(banner)
    });
    let printer = printer.inspect_err(|_| _ = console::print(banner));
    let mut systemd = Systemd::ready();
    while !service.has_stopped() && !interruption.is_requested() {
        if interruption.take_hangup() || watch.as_mut().is_some_and(Watch::take_change) {
            // The service logs the result, and its statistics keep it.
            let _ = service.reload();
        }
        systemd.feed_watchdog(|| service.check_health());
        std::thread::sleep(CHECK_INTERVAL);
    }
    Systemd::stopping();
    let outcome = service.stop();
    drop(server);
    drop(printer.map(std::thread::JoinHandle::join));
    console::print(format_args!("\n{}", client::stats::traffic(&service.snapshot())));
    outcome
}

/// Claims the instance's name. Failing to get a control socket is only a warning, unless `--instance` was given.
fn claim(options: &RunOptions, deployment: &Deployment) -> Result<Option<Instance>> {
    if let Some(name) = &options.instance {
        return Instance::claim(name).map(Some);
    }
    match Instance::claim_like(&deployment.path().file_stem().unwrap_or_default().to_string_lossy())
    {
        Err(error) if error.kind() == ErrorKind::Runtime => {
            log::warn!(
                "`stats`, `top`, `capture` and `reload` will not find this instance: {error}"
            );
            Ok(None)
        }
        claimed => claimed.map(Some),
    }
}
