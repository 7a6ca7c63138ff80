//! From a file's text to a deployment. Every error keeps its place in the text.

mod branch;
mod expand;
mod forward;
mod keys;
mod members;
mod memory;
mod node;
mod placement;
mod port;
mod require;
mod schema;
mod secrets;
mod shares;
mod source;
mod steering;
mod streams;
mod value_type;

use std::path::Path;
use std::sync::Arc;

use node::{Diagnostic, Located, Node};
use port::PortDraft;
pub(super) use schema::schema;
use serde::Deserialize;
use source::Source;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::{Deployment, Loader};
use crate::driver::ArgKind;
use crate::plan::{PortPlan, files};
use crate::service::Outline;
use crate::{Config, Hugepages, Idle, Plan, Result};

/// The newest version of the format. A key may be added without a new one; nothing else may change.
const VERSION: u64 = 1;

pub(super) fn load(loader: &Loader, path: &Path) -> Result<Deployment> {
    let source = Source::read(path)?;
    parse(&source)
        .and_then(|root| interpret(loader, &source, Node::root(&root)))
        .map_err(|error| source.show(&error))
}

fn parse(source: &Source) -> Located<Spanned<DeValue<'_>>> {
    let table = DeTable::parse(&source.text)
        .map_err(|error| Diagnostic::of_syntax(&error, &source.text))?;
    let mut root = Spanned::new(0..0, DeValue::Table(table.into_inner()));
    // Before all else: a newer file may have anything in it.
    if let Some(version) = Node::root(&root).get("version")
        && let Some(newer) = version.number::<u64>().filter(|&number| number > VERSION)
    {
        let cause =
            format!("the file is of version {newer}, and this pollmode reads up to {VERSION}");
        return version.refuse(cause, "upgrade pollmode");
    }
    expand::all(&mut root, &|name| std::env::var(name))?;
    Ok(root)
}

fn interpret(loader: &Loader, source: &Source, root: Node<'_>) -> Located<Deployment> {
    value_type::check_table(root, keys::ROOT, &[])?;
    let mut drafts = port::read_all(root, &loader.drivers, source)?;
    let (forwards, inputs) = forward::read_all(root, loader, &mut drafts)?;
    let (groups, fan_outs) = inputs.into_streams(&mut drafts);
    let (forwards, makers) = forwards.into_iter().unzip();
    let ports =
        drafts.iter().map(|draft| draft.plan(&loader.drivers)).collect::<Located<Vec<_>>>()?;
    check_unshared(&drafts, &ports)?;

    let mut config = Config {
        drivers: loader.drivers.clone(),
        idle: Idle::Sleep,
        names_may_repeat: true,
        fan_outs,
        ..Config::default()
    };
    config.ports = ports.iter().map(|port| (port.device.clone(), port.config.clone())).collect();
    config.memory = memory::read(root.get("memory"))?;
    let workers = root.get("workers");
    let setting = |key| workers?.get(key);
    config.burst = setting("burst").and_then(Node::number).unwrap_or(config.burst);
    if setting("idle").and_then(Node::text) == Some("poll") {
        config.idle = Idle::Poll;
    }
    let owners =
        placement::place(workers, &groups, &drafts, &ports, &loader.allowed_cpus, &mut config)?;

    let required =
        |word| root.get("require")?.items().into_iter().find(|item| item.text() == Some(word));
    if let Some(hugepages) = required("hugepages") {
        if config.memory.hugepages == Hugepages::Never {
            return hugepages.refuse("`[memory]` turns hugepages off", "leave one of the two out");
        }
        config.memory.hugepages = Hugepages::Require;
    }
    let plan = Plan::make(config, &[], loader.allowed_cpus.clone())
        .map_err(|error| memory::locate(root, error))?;
    require::check(&required, &plan, &drafts)?;

    let app = root.get("app").map(|app| app.deserialize(|value| toml::Table::deserialize(value)));
    Ok(Deployment {
        loader: loader.clone(),
        makers,
        app: app.transpose()?.unwrap_or_default(),
        needs_device_rules: required("device_rules").is_some(),
        outline: Arc::new(Outline {
            path: source.absolute.clone(),
            forwards,
            owners,
            channels: Vec::new(),
            exits_on_eof: exits_on_eof(root, &plan)?,
            eof_linger: root.get("eof_linger").map(|node| eof_linger(root, node)).transpose()?,
            metrics: root.get("metrics").map(listen_address).transpose()?,
            ports: drafts.into_iter().map(|draft| draft.entry).collect(),
            plan,
        }),
    })
}

/// Refuses a file or a device that two ports have, at the second of them.
fn check_unshared(drafts: &[PortDraft<'_>], ports: &[PortPlan]) -> Located<()> {
    let check = |ports: &[PortPlan]| {
        files::check(ports, &[], &[]).and_then(|()| crate::plan::members::check_unshared(ports))
    };
    let Err(error) = check(ports) else { return Ok(()) };
    let at_fault = (0..ports.len()).find(|&last| check(&ports[..=last]).is_err());
    Err(drafts[at_fault.unwrap_or(0)].node.error(error))
}

fn exits_on_eof(root: Node<'_>, plan: &Plan) -> Located<bool> {
    match root.get("exit_on_eof").filter(|node| node.is_true()) {
        Some(node) if plan.files(ArgKind::InputFile).next().is_none() => {
            node.refuse("no port reads a file, so there is no end to wait for", "leave this out")
        }
        node => Ok(node.is_some()),
    }
}

fn eof_linger(root: Node<'_>, linger: Node<'_>) -> Located<std::time::Duration> {
    if !root.switch("exit_on_eof", false) {
        let cause = "the run does not end with its files, so it cannot linger";
        return linger.refuse(cause, "add `exit_on_eof = true`, or leave this out");
    }
    linger.parse::<humantime::Duration>("a time, such as \"500ms\" or \"0s\"").map(Into::into)
}

fn listen_address(metrics: Node<'_>) -> Located<std::net::SocketAddr> {
    if !cfg!(feature = "metrics") {
        let remedy = "build it with pollmode's feature `metrics`, or leave this out";
        return metrics.refuse("this program has no metrics endpoint", remedy);
    }
    metrics
        .required("listen")
        .parse("an IP address and a port, such as \"127.0.0.1:9184\" or \"[::]:9184\"")
}
