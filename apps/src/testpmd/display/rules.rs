//! A port's flow rules.

use itertools::Itertools;
use pollmode::flow::{Condition, Hits, Layer, Place, Rule, RuleInfo};

use super::add_line;

/// DPDK's columns, and then where each rule runs.
pub fn rules(rules: &mut [RuleInfo]) -> String {
    rules.sort_by_key(|info| (info.rule.group, info.rule.priority, info.id));
    let mut text =
        if rules.is_empty() { String::new() } else { "ID\tGroup\tPrio\tAttr\tRule\n".to_owned() };
    for RuleInfo { id, rule, place, .. } in &*rules {
        let layers = rule
            .pattern
            .iter()
            .filter(|condition| condition.is_item())
            .map(Condition::layer)
            .map(Layer::name);
        let actions = rule.actions.iter().map(pollmode::flow::Action::name);
        let words = layers.chain(["=>"]).chain(actions).join(" ").to_uppercase();
        let direction = attributes(rule);
        let place = match place {
            Place::Device => "device".to_owned(),
            Place::Software(Some(reason)) => format!("software: {reason}"),
            _ => "software".to_owned(),
        };
        add_line!(text, "{id}\t{}\t{}\t{direction}\t{words}\t({place})", rule.group, rule.priority);
    }
    text
}

fn attributes(rule: &Rule) -> &'static str {
    if rule.egress { "-e-" } else { "i--" }
}

pub fn aged_rules(port: pollmode::PortId, rules: &[RuleInfo]) -> String {
    let mut text = format!("Port {port} total aged flows: {}\n", rules.len());
    if !rules.is_empty() {
        add_line!(text, "{:<20}\tID\tGroup\tPrio\tAttr", "Type");
    }
    for RuleInfo { id, rule, .. } in rules {
        add_line!(
            text,
            "{:<20}\t{id}\t{}\t{}\t{}\t",
            "Flow",
            rule.group,
            rule.priority,
            attributes(rule)
        );
    }
    text
}

pub fn rule_hits(Hits { packets, bytes, .. }: Hits) -> String {
    format!("COUNT:\n hits_set: 1\n bytes_set: 1\n hits: {packets}\n bytes: {bytes}\n")
}
