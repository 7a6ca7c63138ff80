//! `[[forward]]`: its ports, its mode and its name.

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::node::{Diagnostic, Located, Node};
use super::port::PortDraft;
use super::streams::Inputs;
use super::value_type::{self, ValueType};
use super::{branch, shares};
use crate::PortId;
use crate::deploy::{Loader, Maker, Role};
use crate::plan::Spread;
use crate::service::{Direction, ForwardEntry};

/// A port, and the place in the file that names it.
pub(super) type End<'a> = (PortId, Node<'a>);

type Entry = (ForwardEntry, Maker);

/// Reads the forwards, and notes in `ports` which of them receive.
pub(super) fn read_all<'a>(
    root: Node<'a>,
    loader: &Loader,
    ports: &mut [PortDraft<'a>],
) -> Located<(Vec<Entry>, Inputs)> {
    let (mut forwards, mut inputs) = (Vec::<Entry>::new(), Inputs::default());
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
        let branch = branch::read(node, index)?;
        let outputs = [to.clone(), ends(node, "standby", ports)?].concat();
        let is_hashed = branch.spread != Spread::Copy && !from.is_empty() && !to.is_empty();
        let directions = [&outputs[..], if both_ways { &from } else { &[] }].into_iter();
        let hashed: Vec<_> =
            directions.filter(|ends| is_hashed && ends.len() > 1).flatten().copied().collect();
        shares::check(node, &outputs, &hashed)?;
        let mut directions = Vec::new();
        for ends @ [_, to] in
            [[&from[..], &outputs], [&outputs, &from]].into_iter().take(1 + usize::from(both_ways))
        {
            inputs.connect(ports, ends, &branch, node)?;
            let share = |&(port, _): &End<'_>| shares::read(node, &ports[port].entry.name);
            let shares = if is_hashed && to.len() > 1 {
                to.iter().map(share).collect::<Located<_>>()?
            } else {
                Vec::new()
            };
            directions
                .push(Direction { outputs: to.iter().map(|&(port, _)| port).collect(), shares });
        }

        let names = |ends: &[End<'_>]| {
            ends.iter().filter_map(|(_, node)| node.text()).collect::<Vec<_>>().join("+")
        };
        let name = node
            .get("name")
            .and_then(Node::text)
            .map_or_else(|| format!("{}>{}", names(&from), names(&to)), str::to_owned);
        if let Some(empty) = node.get("name").filter(|_| name.is_empty()) {
            return Err(empty.invalid("text that is not empty"));
        }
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
        forwards.push((
            ForwardEntry {
                name,
                mode: mode_name.to_owned(),
                filter: branch.filter.map(|filter| filter.to_string()),
                directions,
            },
            make,
        ));
    }
    Ok((forwards, inputs))
}

fn ends<'a>(forward: Node<'a>, key: &str, ports: &[PortDraft<'_>]) -> Located<Vec<End<'a>>> {
    let mut ends: Vec<End<'a>> = Vec::new();
    for node in forward.items_of(key) {
        let text = node.text().unwrap_or_default();
        if let Some(bond) = ports.iter().find(|port| port.has_member(text)) {
            let cause = format!("`{text}` is a member of the bond `{}`", bond.entry.name);
            return node.refuse(cause, "name the bond");
        }
        let names = ports.iter().map(|port| port.entry.name.as_str());
        let port = value_type::choose(node, "port", names)?;
        if ends.iter().any(|&(earlier, _)| earlier == port) {
            return node.refuse(format!("`{key}` names this port twice"), "name it once");
        }
        ends.push((port, node));
    }
    Ok(ends)
}
