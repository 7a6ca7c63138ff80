//! The tables under `[ports]` that a bond names as its members. They describe devices, and are no ports.

use super::keys;
use super::node::{Located, Node};
use super::value_type::{self, ValueType};
use crate::DeviceSpec;

fn is_bond(table: Node<'_>) -> bool {
    table.get("driver").and_then(Node::text) == Some("bonding")
}

/// The tables of members, and those of ports.
pub(super) fn apart(ports: Node<'_>) -> Located<(Vec<Node<'_>>, Vec<Node<'_>>)> {
    let (tables, mut members) = (ports.entries(), Vec::<Node<'_>>::new());
    for &bond in tables.iter().filter(|table| is_bond(**table)) {
        let names = bond.items_of(DeviceSpec::MEMBER);
        if names.is_empty() {
            let remedy = "name their tables, as in `member = [\"left\", \"right\"]`";
            return bond.refuse(format!("the bond `{}` has no members", bond.key), remedy);
        }
        for name in names {
            ValueType::Text("left").check(name)?;
            let table = tables[value_type::choose(name, "port", tables.iter().map(|it| it.key))?];
            if is_bond(table) {
                return name.refuse("a bond cannot be a member", "name its members instead");
            } else if members.iter().any(|member| member.key == table.key) {
                return name.refuse(format!("`{}` is a member already", table.key), "name it once");
            }
            check_keys(table, bond)?;
            members.push(table);
        }
    }
    let is_port = |table: &Node<'_>| members.iter().all(|member| member.key != table.key);
    let ports = tables.into_iter().filter(is_port).collect();
    Ok((members, ports))
}

fn check_keys(member: Node<'_>, bond: Node<'_>) -> Located<()> {
    let mut of_ports = keys::PORT.iter().filter(|key| !["driver", "pci"].contains(&key.name));
    of_ports.find_map(|key| member.get(key.name)).map_or(Ok(()), |key| {
        key.refuse_key(
            format!("`{}` is a member, and has its bond's `{}`", member.key, key.key),
            format!("move this to the table of `{}`", bond.key),
        )
    })
}

/// Those of `all` that `port` names, in its order.
pub(super) fn of<'a>(port: Node<'a>, all: &[Node<'a>]) -> impl Iterator<Item = Node<'a>> {
    let names = port.items_of(DeviceSpec::MEMBER).into_iter().filter(move |_| is_bond(port));
    names.filter_map(|name| all.iter().find(|table| Some(table.key) == name.text()).copied())
}
