//! A snapshot in Prometheus's text format. Users' dashboards have these names: add, but never change one.

use std::collections::BTreeMap;
use std::fmt::{Display, Write};

use crate::driver::MemberState;
use crate::service::snapshot::{Forward, Member, Port, Snapshot, Totals};

/// A sample's labels, as they are written after its name.
type Labels = String;

struct Page(String);

pub(super) fn of(snapshot: &Snapshot) -> String {
    let mut page = Page(String::new());
    page.traffic("rx", "received", &snapshot.ports, |port| (&port.rx, &port.rx_queues));
    page.traffic("tx", "sent", &snapshot.ports, |port| (&port.tx, &port.tx_queues));
    page.ports(&snapshot.ports);
    page.members(&snapshot.ports);
    page.rules(&snapshot.ports);
    page.work(snapshot);
    page.steering(snapshot);
    page.application(snapshot);
    page.process(snapshot);
    page.0
}

fn labels<const N: usize>(pairs: [(&str, &dyn ToString); N]) -> Labels {
    let escape = |text: &str| text.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
    let pairs = pairs.map(|(name, value)| format!("{name}=\"{}\"", escape(&value.to_string())));
    format!("{{{}}}", pairs.join(","))
}

/// Each of `items`, with the one label that tells it from the others. `value` also gets its index.
fn labelled<'a, T, V: ToString>(
    items: &'a [T],
    label: &str,
    value: fn(usize, &'a T) -> V,
) -> Vec<(Labels, &'a T)> {
    let row = |(index, item)| (labels([(label, &value(index, item))]), item);
    items.iter().enumerate().map(row).collect()
}

impl Page {
    fn family<T: Display>(
        &mut self,
        name: &str,
        help: &str,
        samples: impl IntoIterator<Item = (Labels, T)>,
    ) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        // Writing to a string cannot fail.
        let _ = writeln!(self.0, "# HELP pollmode_{name} {help}\n# TYPE pollmode_{name} {kind}");
        for (labels, value) in samples {
            let _ = writeln!(self.0, "pollmode_{name}{labels} {value}");
        }
    }

    /// A family with a sample for each of `rows`.
    fn each<T, V: Display>(
        &mut self,
        rows: &[(Labels, &T)],
        name: &str,
        help: &str,
        value: fn(&T) -> V,
    ) {
        self.family(name, help, rows.iter().map(|(labels, row)| (labels.clone(), value(row))));
    }

    fn traffic(
        &mut self,
        side: &str,
        verb: &str,
        ports: &[Port],
        of: fn(&Port) -> (&Totals, &Vec<Totals>),
    ) {
        let (mut queues, mut drops) = (Vec::new(), Vec::new());
        for port in ports {
            let (sum, by_queue) = of(port);
            for (queue, totals) in by_queue.iter().enumerate() {
                queues.push((labels([("port", &port.name), ("queue", &queue)]), totals));
            }
            for (reason, count) in &sum.drops {
                drops.extend(
                    count.map(|count| (labels([("port", &port.name), ("reason", reason)]), count)),
                );
            }
        }
        let name = |what| format!("{side}_{what}_total");
        self.each(&queues, &name("packets"), &format!("Packets {verb}."), |queue| queue.packets);
        self.each(&queues, &name("bytes"), &format!("Bytes {verb}, without FCS."), |queue| {
            queue.bytes
        });
        self.each(&queues, &name("alloc_failures"), "Times that the pool was empty.", |queue| {
            queue.alloc_failures
        });
        self.family(&name("drops"), "Packets lost. A count that cannot be read is absent.", drops);
    }

    fn ports(&mut self, ports: &[Port]) {
        let info = ports.iter().map(|Port { name, driver, datapath, steering, .. }| {
            (
                labels([
                    ("port", name),
                    ("driver", driver),
                    ("datapath", datapath),
                    ("steering", steering),
                ]),
                1,
            )
        });
        self.family("port_info", "The driver and the data path in use.", info);
        let ports = labelled(ports, "port", |_, port| &port.name);
        self.each(&ports, "link_up", "Whether the link is up.", |port| u8::from(port.link_up));
        let known = |value: fn(&Port) -> Option<u64>| {
            ports.iter().filter_map(move |(labels, port)| Some((labels.clone(), value(port)?)))
        };
        self.family(
            "link_speed_bytes_per_second",
            "The speed of the link. It is absent if unknown.",
            known(|port| Some(u64::from(port.link_speed_mbps?) * 1_000_000 / 8)),
        );
        self.family(
            "link_full_duplex",
            "Whether the link is full duplex. It is absent if unknown.",
            known(|port| Some((port.link_duplex.as_ref()? == "full").into())),
        );
        self.family(
            "capture_files_written_total",
            "Rotating files that the port has finished.",
            known(|port| port.extra.get("tx_files_written").copied()),
        );
        self.family(
            "capture_files_deleted_total",
            "Rotating files that it has deleted to stay within its limits.",
            known(|port| port.extra.get("tx_files_deleted").copied()),
        );
        self.each(
            &ports,
            "link_changes_total",
            "Times that the link went down or came up.",
            |port| port.link_changes,
        );
        self.each(&ports, "port_starts_total", "Times that the port was started.", |port| {
            port.starts
        });
        self.each(
            &ports,
            "port_recoveries_total",
            "Times that the port was started after a fault.",
            |port| port.recoveries,
        );
        self.each(&ports, "port_failed", "Whether the port has failed for good.", |port| {
            u8::from(port.error.is_some())
        });
    }

    fn members(&mut self, ports: &[Port]) {
        let (mut members, mut states) = (Vec::new(), Vec::new());
        for Port { name, members: own, .. } in ports {
            for member in own {
                members.push((labels([("port", name), ("member", &member.name)]), member));
                for state in MemberState::ALL.iter().map(|state| state.name()) {
                    let labels =
                        labels([("port", name), ("member", &member.name), ("state", &state)]);
                    states.push((labels, u8::from(member.state == state)));
                }
            }
        }
        self.family("member_state", "1 for the state that a member of a bond is in.", states);
        let mut count = |what: &str, help: &str, count: fn(&Member) -> u64| {
            self.each(&members, &format!("member_{what}_total"), help, count);
        };
        count("link_changes", "Times that its link went down or came up.", |it| it.link_changes);
        count("rx_packets", "Packets that a member received.", |it| it.rx_packets);
        count("rx_bytes", "Bytes that it received, without FCS.", |it| it.rx_bytes);
        count("rx_drops", "Packets that it lost, or did not collect.", |it| it.rx_dropped);
        count("tx_packets", "Packets that a member sent.", |it| it.tx_packets);
        count("tx_bytes", "Bytes that it sent, without FCS.", |it| it.tx_bytes);
        count("tx_drops", "Packets that it lost, and copies that it missed.", |it| it.tx_dropped);
    }

    fn rules(&mut self, ports: &[Port]) {
        let (mut places, mut rules) = (Vec::new(), Vec::new());
        for port in ports {
            let place = |place: &str| labels([("port", &port.name), ("place", &place)]);
            places.push((place("device"), port.rules_in_device));
            places.push((place("software"), port.rules_in_software));
            for rule in &port.rules {
                rules.push((labels([("port", &port.name), ("rule", &rule.name)]), rule));
            }
        }
        self.family("rules", "Flow rules, by where they run.", places);
        self.each(&rules, "rule_packets_total", "Packets that a rule counted.", |rule| {
            rule.packets
        });
        self.each(&rules, "rule_bytes_total", "Bytes that a rule counted.", |rule| rule.bytes);
    }

    fn work(&mut self, Snapshot { forwards, workers, pools, .. }: &Snapshot) {
        let forwards = labelled(forwards, "forward", |_, forward| &forward.name);
        let mut fate = |fate: &str, help: &str, count: fn(&Forward) -> u64| {
            self.each(&forwards, &format!("forward_{fate}_packets_total"), help, count);
        };
        fate("received", "Packets from a forward's inputs.", |each| each.received);
        fate("generated", "Packets that its mode made.", |each| each.generated);
        fate("sent", "Packets that its outputs took and did not drop.", |each| each.sent);
        fate("dropped", "Packets that its outputs had no room for, or dropped.", |each| {
            each.dropped
        });
        fate("consumed", "Packets that ended in its mode.", |each| each.consumed);

        let workers = labelled(workers, "worker", |index, _| index);
        self.each(&workers, "worker_busy_seconds_total", "Time spent moving packets.", |worker| {
            worker.busy_seconds
        });
        self.each(&workers, "worker_stalled", "Whether the worker does not answer.", |worker| {
            u8::from(worker.stalled)
        });

        let pools = labelled(pools, "pool", |index, _| index);
        self.each(&pools, "pool_buffers", "All buffers.", |pool| pool.buffers);
        self.each(&pools, "pool_free_buffers", "Buffers in no packet, queue or cache.", |pool| {
            pool.free
        });
        self.each(&pools, "pool_on_hugepages", "Whether the pool is on hugepages.", |pool| {
            u8::from(pool.hugepages)
        });
    }

    fn steering(&mut self, Snapshot { ports, forwards, .. }: &Snapshot) {
        let ports = labelled(ports, "port", |_, port| &port.name);
        self.each(
            &ports,
            "unmatched_packets_total",
            "Packets that no forward's match wanted.",
            |port| port.unmatched,
        );
        let (mut matches, mut outputs, mut states) = (Vec::new(), Vec::new(), Vec::new());
        for Forward { name, filter, outputs: own, .. } in forwards {
            matches.extend(
                filter.iter().map(|filter| (labels([("forward", name), ("match", filter)]), 1)),
            );
            for output in own {
                outputs.push((labels([("forward", name), ("port", &output.port)]), output));
                for state in ["active", "standby", "returning", "down"] {
                    let labels =
                        labels([("forward", name), ("port", &output.port), ("state", &state)]);
                    states.push((labels, u8::from(output.state == state)));
                }
            }
        }
        let selecting = forwards.iter().filter(|forward| forward.filter.is_some());
        self.family(
            "forward_matched_packets_total",
            "Packets that a forward's match selected.",
            selecting.map(|forward| (labels([("forward", &forward.name)]), forward.matched)),
        );
        self.family("forward_match_info", "The match of a forward.", matches);
        self.family("output_state", "1 for the state that an output of a forward is in.", states);
        self.each(
            &outputs,
            "output_sent_packets_total",
            "A forward's packets that an output took.",
            |output| output.sent,
        );
        self.each(
            &outputs,
            "output_dropped_packets_total",
            "Those that it had no room for, or dropped.",
            |output| output.dropped,
        );
    }

    fn application(&mut self, Snapshot { forwards, channels, .. }: &Snapshot) {
        let named = |label: &'static str, of: fn(&Forward) -> &BTreeMap<String, u64>| {
            forwards.iter().flat_map(move |each| {
                of(each).iter().map(move |(name, count)| {
                    (labels([("forward", &each.name), (label, name)]), count)
                })
            })
        };
        let counters = named("counter", |each| &each.counters);
        self.family("app_counts_total", "The application's own counters.", counters);
        let discards = named("reason", |each| &each.discards);
        self.family("app_discards_total", "Packets that the application discarded.", discards);
        let overflows =
            channels.iter().map(|each| (labels([("channel", &each.name)]), each.overflows));
        self.family("channel_overflows_total", "Messages that a full channel refused.", overflows);
    }

    fn process(&mut self, Snapshot { reloads, log_lines_lost, .. }: &Snapshot) {
        let results = [("applied", reloads.applied), ("refused", reloads.refused)];
        let results = results.map(|(result, count)| (labels([("result", &result)]), count));
        self.family("reloads_total", "Reloads, by result.", results);
        let success = [(Labels::new(), u8::from(reloads.last_error.is_none()))];
        self.family("last_reload_successful", "0 if the last reload was refused.", success);
        let time = reloads.last_timestamp_seconds.map(|time| (Labels::new(), time));
        self.family("last_reload_timestamp_seconds", "When the last reload was.", time);
        self.family(
            "log_lines_lost_total",
            "Log lines that were lost because the log was not being read.",
            [(Labels::new(), log_lines_lost)],
        );
        let version = labels([("version", &env!("CARGO_PKG_VERSION"))]);
        self.family("build_info", "The version of pollmode.", [(version, 1)]);
    }
}

#[test]
fn every_metric_stays() {
    use crate::service::snapshot::{Channel, Output, Pool, Rule, Worker};

    let (totals, named) =
        (Totals::new(crate::Counts::default(), []), BTreeMap::from([(String::new(), 1)]));
    let queues = vec![totals.clone()];
    let port = Port {
        rx: totals.clone(),
        tx: totals,
        rx_queues: queues.clone(),
        tx_queues: queues,
        rules: vec![Rule::default()],
        extra: ["tx_files_written", "tx_files_deleted"].map(|name| (name.into(), 1)).into(),
        members: vec![Member::default()],
        ..Port::default()
    };
    let page = of(&Snapshot {
        ports: vec![port],
        forwards: vec![Forward {
            discards: named.clone(),
            counters: named,
            filter: Some(String::new()),
            outputs: vec![Output::default()],
            ..Forward::default()
        }],
        workers: vec![Worker::default()],
        pools: vec![Pool::default()],
        channels: vec![Channel::default()],
        ..Snapshot::default()
    });
    let mut entries = Vec::new();
    for line in page.lines() {
        entries.extend(line.strip_prefix("# TYPE ").map(String::from));
        if let Some((name, labels)) = line.split_once('{').filter(|_| !line.starts_with('#')) {
            let labels = labels.split(',').filter_map(|label| label.split_once('='));
            entries.extend(labels.map(|(label, _)| format!("{name}{{{label}}}")));
        }
    }
    pollmode_testbed::surface::check("metrics", "metric", entries);
}
