//! RSS settings, in DPDK's names and bits.

use pollmode::{RssConfig, RssFields, RssOnly};

use super::add_line;

/// DPDK's flow types, with the kind that each is here and its bit.
const TYPES: [(&str, RssFields, u32); 13] = [
    ("ipv4", RssFields::IPV4, 2),
    ("ipv4-frag", RssFields::IPV4, 3),
    ("ipv4-tcp", RssFields::IPV4_TCP, 4),
    ("ipv4-udp", RssFields::IPV4_UDP, 5),
    ("ipv4-other", RssFields::IPV4, 7),
    ("ipv6", RssFields::IPV6, 8),
    ("ipv6-frag", RssFields::IPV6, 9),
    ("ipv6-tcp", RssFields::IPV6_TCP, 10),
    ("ipv6-udp", RssFields::IPV6_UDP, 11),
    ("ipv6-other", RssFields::IPV6, 13),
    ("ipv6-ex", RssFields::IPV6, 15),
    ("ipv6-tcp-ex", RssFields::IPV6_TCP, 16),
    ("ipv6-udp-ex", RssFields::IPV6_UDP, 17),
];

fn types(fields: RssFields) -> impl Iterator<Item = &'static (&'static str, RssFields, u32)> {
    TYPES.iter().filter(move |(_, kind, _)| fields.contains(*kind))
}

pub(super) fn names(fields: RssFields) -> String {
    types(fields).flat_map(|(name, ..)| ["  ", name]).collect()
}

pub fn rss_mask(fields: RssFields) -> u64 {
    types(fields).map(|(.., bit)| 1 << bit).sum()
}

pub fn rss_hash(rss: Option<&RssConfig>, with_key: bool) -> String {
    let Some(rss) = rss.filter(|rss| !rss.fields.is_empty()) else {
        return "RSS disabled\n".to_owned();
    };
    let mut text = format!("RSS functions:\n{}\n", names(rss.fields));
    for (name, _) in RssOnly::NAMES.iter().filter(|(_, end)| rss.options.only.contains(*end)) {
        text.insert_str(text.len() - 1, &format!("  {name}"));
    }
    if rss.options.inner {
        text.insert_str(text.len() - 1, "  level-inner");
    }
    if with_key {
        let digits = rss.effective_long_key().map(|byte| format!("{byte:02X}"));
        add_line!(text, "RSS key:\n{}", digits[..rss.key_len()].concat());
    }
    text
}
