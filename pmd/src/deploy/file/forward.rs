//! `[[forward]]`: from ports to streams.

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::node::{Diagnostic, Located, Node};
use super::port::PortDraft;
use super::shares;
use super::value_type::{self, ValueType};
use crate::deploy::{Loader, Maker, Role};
use crate::service::ForwardEntry;
use crate::{PortId, QueueId, Spread, Stream};

/// The streams that must be on one worker.
pub(super) struct StreamGroup {
    /// Their receive queue or, with none, their transmit queue.
    pub(super) queue: QueueId,
    pub(super) streams: Vec<Stream>,
    pub(super) forward: usize,
}

/// A port, and the place in the file that names it.
pub(super) type End<'a> = (PortId, Node<'a>);

type Entry = (ForwardEntry, Maker);

/// Reads the forwards, and notes in `ports` which of their directions are used.
pub(super) fn read_all<'a>(
    root: Node<'a>,
    loader: &Loader,
    ports: &mut [PortDraft<'a>],
) -> Located<(Vec<Entry>, Vec<StreamGroup>)> {
    let (mut forwards, mut groups) = (Vec::<Entry>::new(), Vec::new());
    for (index, node) in root.items_of("forward").into_iter().enumerate() {
        let (from, to) = (ends(node, "from", ports)?, ends(node, "to", ports)?);
        if let Some(mode) = node.get("mode") {
            value_type::choose(mode, "mode", loader.modes.keys().map(String::as_str))?;
        }
        let mode_name = node.get("mode").and_then(Node::text).unwrap_or("io");
        let (mode, both_ways) = (&loader.modes[mode_name], node.switch("bidirectional", false));
        for (key, ends, role) in [("from", &from, Role::Generates), ("to", &to, Role::Consumes)] {
            if ends.is_empty() && (mode.role != role || both_ways) {
                return Err(value_type::missing(node, key, ValueType::Text("wan")));
            }
        }
        let spread = match node.get("spread").and_then(Node::text) {
            Some("copy") => Spread::Copy,
            Some("inner_hash") => Spread::InnerHash,
            _ => Spread::Hash,
        };
        let outputs = [to.clone(), ends(node, "standby", ports)?].concat();
        let is_hashed = spread != Spread::Copy && !from.is_empty() && !to.is_empty();
        let directions = [&outputs[..], if both_ways { &from } else { &[] }].into_iter();
        let hashed: Vec<_> =
            directions.filter(|ends| is_hashed && ends.len() > 1).flatten().copied().collect();
        shares::check(node, &outputs, &hashed)?;
        groups.extend(connect(ports, &from, &outputs, spread, (index, node))?);
        if both_ways {
            groups.extend(connect(ports, &outputs, &from, spread, (index, node))?);
        }

        let names = |ends: &[End<'_>]| {
            ends.iter().filter_map(|(_, node)| node.text()).collect::<Vec<_>>().join("+")
        };
        let name = node
            .get("name")
            .and_then(Node::text)
            .map_or_else(|| format!("{}>{}", names(&from), names(&to)), str::to_owned);
        if forwards.iter().any(|(earlier, _)| earlier.name == name) {
            let cause = format!("two forwards are named `{name}`");
            return node.get("name").unwrap_or(node).refuse(cause, "give each a `name` of its own");
        }
        let empty = Spanned::new(0..0, DeValue::Table(DeTable::new()));
        let make = match root.get("app") {
            Some(app) => app.deserialize(&*mode.prepare)?,
            None => Node::root(&empty)
                .deserialize(&*mode.prepare)
                .map_err(|Diagnostic { error, .. }| node.error(error))?,
        };
        forwards.push((ForwardEntry { name, mode: mode_name.to_owned() }, make));
    }
    Ok((forwards, groups))
}

fn ends<'a>(forward: Node<'a>, key: &str, ports: &[PortDraft<'_>]) -> Located<Vec<End<'a>>> {
    let mut ends: Vec<End<'a>> = Vec::new();
    for node in forward.items_of(key) {
        let names = ports.iter().map(|port| port.entry.name.as_str());
        let port = value_type::choose(node, "port", names)?;
        if ends.iter().any(|&(earlier, _)| earlier == port) {
            return node.refuse(format!("`{key}` names this port twice"), "name it once");
        }
        ends.push((port, node));
    }
    Ok(ends)
}

/// The streams of one direction of a forward.
fn connect(
    ports: &mut [PortDraft<'_>],
    from: &[End<'_>],
    to: &[End<'_>],
    spread: Spread,
    (forward, table): (usize, Node<'_>),
) -> Located<Vec<StreamGroup>> {
    let share = |&(port, _): &End<'_>| shares::read(table, &ports[port].entry.name);
    let shares = to.iter().map(share).collect::<Located<Vec<_>>>()?;
    let (mut groups, spread) = (Vec::new(), (to.len() > 1).then_some(spread));
    for &(port, node) in from {
        if std::mem::replace(&mut ports[port].receives, true) {
            let name = &ports[port].entry.name;
            return node.refuse(
                format!("the queues of port `{name}` would be polled twice"),
                "receive from it in one forward, with all its outputs in `to` and `spread = \"copy\"`",
            );
        }
        for queue in (0..ports[port].queues).map(|queue| QueueId::new(port, queue)) {
            let outputs = to.iter().map(|&(output, _)| next_queue(ports, output));
            let mut streams: Vec<_> = outputs
                .zip(&shares)
                .map(|(tx, &share)| Stream {
                    spread,
                    share: spread.and(Some(share)),
                    ..Stream::new(queue, tx)
                })
                .collect();
            streams.extend(to.is_empty().then(|| Stream::new(queue, None)));
            groups.push(StreamGroup { queue, streams, forward });
        }
    }
    for &(port, _) in to.iter().filter(|_| from.is_empty()) {
        for _ in 0..ports[port].queues {
            let queue = next_queue(ports, port);
            groups.push(StreamGroup { queue, streams: vec![Stream::new(None, queue)], forward });
        }
    }
    Ok(groups)
}

/// Streams take a port's transmit queues in turn, and share them when there are too few.
fn next_queue(ports: &mut [PortDraft<'_>], port: PortId) -> QueueId {
    let queue = ports[port].senders % usize::from(ports[port].queues);
    ports[port].senders += 1;
    QueueId::new(port, queue as u16)
}
