//! `pollmode run` and `pollmode check`.

pub mod app;
mod systemd;

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use pollmode::deploy::control::Instance;
use pollmode::deploy::{Deployment, Service};
use pollmode::{ErrorKind, Result};
use systemd::Systemd;

use crate::signals::{Hangup, Interruption};
use crate::{console, inside};

/// Between two looks at signals and ports.
const PERIOD: Duration = Duration::from_millis(25);

#[derive(Args)]
pub struct RunOptions {
    /// The deployment
    file: PathBuf,

    /// The name that `stats`, `top`, `capture` and `reload` know it by [default: the file's]
    #[arg(long, value_name = "NAME")]
    instance: Option<String>,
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
    console::deliver(match &options.file {
        Some(file) => loader.load(file)?.to_string(),
        None => loader.schema(),
    })
}

pub fn run(options: &RunOptions) -> Result<()> {
    let (interruption, hangup) = (Interruption::catch()?, Hangup::catch()?);
    let deployment = app::loader().load(&options.file)?;
    let instance = claim(options, &deployment)?;
    let name = instance
        .as_ref()
        .map_or(String::new(), |instance| format!(" as instance `{}`", instance.name()));
    let plan = deployment.to_string();

    let service = Service::start(deployment)?;
    let server = instance.map(|instance| instance.serve(&service)).transpose()?;
    console::print(format_args!("{plan}Forwarding{name}\n"));
    let mut systemd = Systemd::ready();
    let ran = loop {
        if hangup.take() {
            // The service logs the result, and its statistics keep it.
            let _ = service.reload();
        }
        systemd.feed_watchdog(|| service.check_health());
        match service.tend() {
            Ok(false) if !interruption.is_requested() => std::thread::sleep(PERIOD),
            outcome => break outcome,
        }
    };
    Systemd::stopping();
    let (running, stopped) = (service.snapshot(), service.stop());
    drop(server);
    // The final counts, with the links as they were before the ports closed.
    let mut last = service.snapshot();
    last.ports.iter_mut().zip(running.ports).for_each(|(port, was)| port.link_up = was.link_up);
    console::print(format_args!("\n{}", inside::stats::traffic(&last)));
    ran.and(stopped)
}

/// Forwarding goes on without a control socket, unless one was asked for by name.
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
