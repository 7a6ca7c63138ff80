//! Which frames a port admits, and on which queue: its filter, RSS and rules.

use std::collections::HashSet;

use super::node::{Located, Node};
use crate::flow::{ParseRuleError, Rule};
use crate::header::MacAddr;
use crate::port::RuleSet;
use crate::{Error, MacFilter, Rss, RssConfig, RssFields, RssOnly};

pub(super) fn mac(node: Node<'_>) -> Located<MacAddr> {
    node.parse("a MAC address such as \"02:00:00:00:00:01\"")
}

pub(super) fn filter(port: Node<'_>, receives: bool) -> Located<MacFilter> {
    let mut filter = MacFilter::default();
    filter.mac = port.get("mac").map(mac).transpose()?;
    if let Some(own) = port.get("mac").filter(|_| filter.mac.is_some_and(MacAddr::is_multicast)) {
        return Err(own.invalid("a unicast address; groups go in `macs`"));
    }
    filter.macs = port.items_of("macs").into_iter().map(mac).collect::<Located<_>>()?;
    filter.vlans = port.items_of("vlans").into_iter().filter_map(Node::number).collect();
    (filter.all_multicast, filter.isolated) =
        (port.switch("all_multicast", false), port.switch("isolated", false));
    if let Some(vlans) = port.get("vlans").filter(|_| filter.vlans.is_empty()) {
        return Err(vlans.invalid("at least one VLAN; leave the key out to admit all"));
    }
    let lists_addresses = !filter.macs.is_empty() || filter.all_multicast;
    filter.promiscuous = port.switch("promiscuous", receives && !lists_addresses);
    Ok(filter)
}

pub(super) fn rss(node: Option<Node<'_>>, queues: u16) -> Located<Rss> {
    let mut rss = RssConfig::new(RssFields::all());
    let Some(node) = node else { return Ok(Rss::Toeplitz(rss)) };
    if let Some(word) = node.text() {
        return Ok(if word == "off" { Rss::Off } else { Rss::Any });
    }
    if let Some(fields) = node.get("fields") {
        let named = |field: Node<'_>| {
            let found = RssFields::NAMES.iter().find(|(name, _)| field.text() == Some(name));
            found.map(|&(_, fields)| fields)
        };
        rss.fields = fields.items().into_iter().filter_map(named).collect();
    }
    rss.symmetric = node.switch("symmetric", false);
    rss.options.inner = node.switch("inner", false);
    let is_listed = |name| node.items_of("only").into_iter().any(|item| item.text() == Some(name));
    rss.options.only = RssOnly::NAMES
        .into_iter()
        .filter_map(|(name, end)| is_listed(name).then_some(end))
        .collect();
    if let Some(text) = node.get("key") {
        rss = text
            .text()
            .and_then(|key| rss.with_hex_key(key))
            .ok_or_else(|| text.invalid("80 hexadecimal digits, or 104 for a key of 52 bytes"))?;
    }
    if let Some(table) = node.get("table") {
        rss.table = Some(table.items().into_iter().filter_map(Node::number).collect());
        rss.effective_table(queues).map_err(|error| table.error(Error::config(error)))?;
    }
    Ok(Rss::Toeplitz(rss))
}

/// The rules, and their names. They know the file's `ports` by their positions.
pub(super) fn rules(
    port: Node<'_>,
    queues: u16,
    ports: &[&str],
) -> Located<(Vec<Rule>, Vec<String>)> {
    let (items, mut rules, mut names, mut taken) =
        (port.items_of("rules"), Vec::new(), Vec::new(), HashSet::new());
    for (position, item) in items.iter().enumerate() {
        let node = item.get("rule").unwrap_or(*item);
        let text = node.text().unwrap_or_default();
        let locate =
            |error: ParseRuleError| node.error_within(error.span.clone(), explain(&error, text));
        rules.push(Rule::parse_among(text, ports).map_err(locate)?);
        let name = item
            .get("name")
            .and_then(Node::text)
            .map_or_else(|| position.to_string(), str::to_owned);
        if !taken.insert(name.clone()) {
            let cause = format!("two rules are named `{name}`");
            return item.get("name").unwrap_or(node).refuse(cause, "rename one");
        }
        names.push(name);
    }
    RuleSet::of(rules.clone(), queues).map_err(|(position, error)| {
        items[position].get("rule").unwrap_or(items[position]).error(error)
    })?;
    Ok((rules, names))
}

fn explain(error: &ParseRuleError, text: &str) -> Error {
    let word = &text[error.span.clone()];
    if word.is_empty() || error.is_unsupported || error.expected.is_empty() {
        return Error::config(error);
    }
    Error::config(format!("`{word:.40}` cannot stand there"))
        .with_choices(word, error.expected.iter().copied())
}
