//! `--dump-config`: a command line as a deployment's file.

use std::collections::BTreeMap;

use itertools::Itertools;
use pollmode::driver::{Arg, ArgKind};
use pollmode::{
    Config, DeviceSpec, Error, Hugepages, MemoryConfig, PortConfig, PortId, QueueId, Result, Rss,
    Stream,
};
use toml::Value;

use super::bonds;
use super::cli::AppFlags;
use super::settings::Settings;
use super::setup::takes_commands;
use crate::deploy::app::App;

#[derive(Default)]
struct Document(Vec<String>);

impl Document {
    fn line(&mut self, line: impl Into<String>) {
        self.0.push(line.into());
    }

    fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.line(format!("{key} = {}", value.into()));
    }

    fn set_unless<T: PartialEq + Into<Value>>(&mut self, key: &str, value: T, default: &T) {
        if value != *default {
            self.set(key, value);
        }
    }

    /// Notes an omission in a comment and in the log, since the file is usually redirected.
    fn leave_out(&mut self, what: &str) {
        log::warn!("the file leaves out {what}");
        self.line(format!("# Left out: {what}"));
    }
}

fn name(port: PortId) -> String {
    format!("port{port}")
}

pub fn toml(config: &Config, settings: &Settings, flags: &AppFlags) -> Result<String> {
    let streams: Vec<_> = config.workers.iter().flat_map(|worker| &worker.streams).collect();
    if streams.is_empty() {
        return Err(Error::config("nothing forwards, so there is no deployment to print")
            .with_remedy("name the devices with --vdev or -a"));
    }
    let mut file = Document::default();
    let receives = streams.iter().any(|stream| stream.rx.is_some());
    let displays = flags.json.is_some() || flags.stats_period > 0;
    for (is_given, what) in [
        (takes_commands(flags), "the prompt and its commands"),
        (flags.duration.is_some(), "--duration"),
        (flags.disable_device_start, "--disable-device-start"),
        (config.record_cycles || config.record_bursts, "the --record flags; use `pollmode top`"),
        (settings.port.hash_packets, "hashing for its own sake, which no mode looks at"),
        (flags.exit_on_eof && !receives, "--exit-on-eof, since nothing is read"),
        (settings.port.qinq.is_on(), "the treatment of outer VLAN tags"),
        (settings.split.lengths.len() > 1, "--rxpkts"),
        (displays, "--json and --stats-period; use `pollmode stats`"),
    ] {
        is_given.then(|| file.leave_out(what));
    }
    file.set("version", 1);
    file.set_unless("exit_on_eof", flags.exit_on_eof && receives, &false);
    if let Some(linger) = flags.eof_linger.filter(|_| receives) {
        file.set("eof_linger", humantime::format_duration(linger).to_string());
    }
    memory(&mut file, &config.memory);
    workers(&mut file, config);

    let mut has_skipped = false;
    for (id, (device, port)) in config.ports.iter().enumerate() {
        let queues = |end: fn(&Stream) -> Option<QueueId>| {
            streams.iter().filter_map(|stream| end(stream)).filter(|queue| queue.port == id).count()
        };
        let (polled, fed) = (queues(|stream| stream.rx), queues(|stream| stream.tx));
        if bonds::is_holder(device.name()) {
            has_skipped = true;
            continue;
        }
        file.line("");
        if polled + fed == 0 {
            file.leave_out(&format!("port {id}, which does not forward"));
            has_skipped = true;
            continue;
        } else if (1..port.rx_queues.into()).contains(&polled) {
            file.leave_out(&format!("the queues of port {id} that nobody polls"));
        }
        let mut tables = Vec::new();
        for (nth, member) in device.members().enumerate() {
            tables.push((member.name().to_owned(), format!("{}_member{nth}", name(id))));
            file.line(format!("[ports.{}]", tables[nth].1));
            for member in config.drivers.ports_of(member)? {
                arguments(&mut file, config, &member, [polled > 0, fed > 0], &[])?;
            }
            file.line("");
        }
        file.line(format!("[ports.{}]", name(id)));
        arguments(&mut file, config, device, [polled > 0, fed > 0], &tables)?;
        file.set_unless("queues", polled.max(fed) as u32, &1);
        port_settings(&mut file, port, polled);
        // The default depends on the port's place in the file.
        if settings.output(id).peer.is_some() || has_skipped {
            file.set("peer_mac", settings.peer(id).to_string());
        }
    }

    let port_of = |end: Option<QueueId>| end.map(|queue| queue.port);
    let pairs = streams.iter().map(|stream| (port_of(stream.rx), port_of(stream.tx)));
    for (from, to) in pairs.sorted().dedup() {
        file.line("\n[[forward]]");
        [("from", from), ("to", to)]
            .into_iter()
            .for_each(|(key, port)| port.into_iter().for_each(|port| file.set(key, name(port))));
        file.set("mode", settings.mode.to_string());
    }
    let app = App::of(&settings.frames, settings.first_bursts > 0);
    if app != App::default() {
        file.line("\n[app]");
        file.line(toml::to_string(&app).map_err(Error::runtime)?.trim_end());
    }
    Ok(file.0.join("\n") + "\n")
}

fn memory(file: &mut Document, memory: &MemoryConfig) {
    let default = MemoryConfig::default();
    file.line("\n[memory]");
    memory.buffers.iter().for_each(|&count| file.set("buffers", count));
    file.set_unless("buffer_size", u32::from(memory.buffer_size), &default.buffer_size.into());
    file.set("cache_size", memory.cache_size);
    file.set_unless("hugepages", memory.hugepages != Hugepages::Never, &true);
    file.set_unless("numa", memory.numa, &true);
    file.set_unless("lock", memory.lock, &true);
}

fn workers(file: &mut Document, config: &Config) {
    file.line("\n[workers]");
    file.set("idle", "poll");
    file.set_unless("burst", config.burst as u32, &(Config::default().burst as u32));
    for worker in &config.workers {
        let queues = worker.streams.iter().filter_map(|stream| stream.rx.or(stream.tx));
        file.line("\n[[workers.place]]");
        file.set("cpus", worker.cpus.iter().map(|&cpu| cpu as u32).collect::<Vec<_>>());
        let queues = queues.map(|QueueId { port, queue }| format!("{}:{queue}", name(port)));
        file.set("queues", queues.collect::<Vec<_>>());
    }
}

/// `tables` has the name of each member of a bond, and that of its table.
fn arguments(
    file: &mut Document,
    config: &Config,
    device: &DeviceSpec,
    [is_polled, is_fed]: [bool; 2],
    tables: &[(String, String)],
) -> Result<()> {
    let driver = config.drivers.find(device)?;
    file.set("driver", driver.name());
    let mut given: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for (key, value) in device.args() {
        let table = tables.iter().find(|(member, _)| Some(member.as_str()) == value);
        given.entry(key).or_default().push(table.map(|(_, table)| table.as_str()).or(value));
    }
    // A file has `queues` in place of AF_XDP's `queue_count`, and that limits the port only beside `start_queue`.
    if given.contains_key("queue_count") {
        given.entry("start_queue").or_insert(vec![Some("0")]);
    }
    for arg in Arg::accepted(driver.arguments()).filter(|arg| arg.is_useful() && !arg.counts_queues)
    {
        match given.get(arg.name).map(Vec::as_slice) {
            None => {}
            Some(_) if arg.kind == ArgKind::InputFile && !is_polled => {
                file.leave_out(&format!("`{}`, which is never read", arg.name));
            }
            Some(_) if arg.kind == ArgKind::OutputFile && !is_fed => {
                file.leave_out(&format!("`{}`, which is never written", arg.name));
            }
            Some(_) if arg.kind == ArgKind::Secret => {
                file.leave_out("the secret; give it in POLLMODE_SECRET");
                file.set(&arg.key(), "${POLLMODE_SECRET}");
            }
            Some([Some(word)])
                if arg.name == "mac" && word.parse::<pollmode::header::MacAddr>().is_err() =>
            {
                file.leave_out(&format!("`mac={word}`; give an address"));
            }
            Some([text]) => file.set(&arg.key(), value(arg, *text)),
            Some(texts) => {
                let values: Vec<_> = texts.iter().map(|text| value(arg, *text)).collect();
                file.set(&arg.key(), values);
            }
        }
    }
    Ok(())
}

/// The plan has checked `text`.
fn value(arg: &Arg, text: Option<&str>) -> Value {
    let (text, literal) =
        (text.unwrap_or("1"), |text: &str| Value::from(text.replace("${", "$${")));
    let is_path = matches!(arg.kind, ArgKind::InputFile | ArgKind::OutputFile);
    match arg.kind {
        ArgKind::Switch => (Arg::switch(text) == Some(true)).into(),
        ArgKind::Number(..) => Arg::number(text).unwrap_or_default().into(),
        ArgKind::InputFile | ArgKind::OutputFile if text == "-" => literal(text),
        // The file may be saved anywhere.
        _ if is_path || *arg == Arg::SECRET_FILE => {
            literal(&std::path::absolute(text).unwrap_or(text.into()).to_string_lossy())
        }
        _ => literal(text),
    }
}

fn port_settings(file: &mut Document, port: &PortConfig, polled: usize) {
    for (key, number) in
        [("rx_depth", port.rx_depth), ("tx_depth", port.tx_depth), ("mtu", port.mtu.map(u32::from))]
    {
        number.into_iter().for_each(|number| file.set(key, number));
    }
    if polled == 0 {
        return;
    }
    match &port.rss {
        _ if polled == 1 => {}
        Rss::Toeplitz(rss) => {
            let fields: Vec<_> = rss.fields.to_string().split(' ').map(Value::from).collect();
            let symmetric = if rss.symmetric { ", symmetric = true" } else { "" };
            let inner = if rss.options.inner { ", inner = true" } else { "" };
            file.line(format!("rss = {{ fields = {}{symmetric}{inner} }}", Value::from(fields)));
        }
        Rss::Off => file.set("rss", "off"),
        _ => file.set("rss", "any"),
    }
    if !port.filter.vlans.is_empty() {
        file.set("vlans", port.filter.vlans.iter().map(|&id| u32::from(id)).collect::<Vec<_>>());
    }
    file.set_unless("isolated", port.filter.isolated, &false);
    file.set_unless("strip_vlan", port.strip_vlan, &false);
    file.set_unless("verify_checksums", port.verify_checksums, &false);
}
