//! Every key of a file, declared once. The checks, their messages and the schema all come from this.

use super::value_type::Key;
use super::value_type::ValueType::{
    self, Choice, Either, Free, List, Mode, Number, Ports, Switch, Table, Text,
};
use crate::MAX_BURST;
use crate::limits;

pub(super) const LAST_CPU: u64 = 4095;
const CPUS: ValueType = Either(&[
    Text("2-3,6"),
    Number(0, LAST_CPU),
    List(&Either(&[Number(0, LAST_CPU), Text("2-3")])),
]);
const MAC: ValueType = Text("02:00:00:00:00:01");
const DEPTH: ValueType = Number(1, limits::MAX_DEPTH as u64);
const PORT_NAMES: ValueType = Either(&[Text("wan"), List(&Text("wan"))]);
const FALLBACKS: &[&str] = &["hugepages", "device_rss", "device_rules", "dedicated_cpus", "numa"];

pub(super) const ROOT: &[Key] = &[
    Key::new("version", Number(1, super::VERSION), "The version of this format. Default: 1"),
    Key::new(
        "require",
        List(&Choice(FALLBACKS)),
        "What to fail without, where pollmode would fall back",
    ),
    Key::new("exit_on_eof", Switch, "End once all input files are forwarded. Default: false"),
    Key::new(
        "eof_linger",
        Text("500ms"),
        "How long to go on after that, for replies. Default: 1s if a live port is read, or else 0s",
    ),
    Key::new("memory", Table(MEMORY), "The buffer pools"),
    Key::new("workers", Table(WORKERS), "The pinned threads"),
    Key::new("ports", Ports, "The ports, by name").required(),
    Key::new("forward", List(&Table(FORWARD)), "What goes where").required(),
    Key::new("metrics", Table(METRICS), "The HTTP endpoint for /metrics, /readyz and /healthz"),
    Key::new("app", Free, "The settings of the modes"),
];

const MEMORY: &[Key] = &[
    Key::new(
        "size",
        Either(&[Text("512MiB"), Number(1, 1 << 48)]),
        "The bytes in each pool. Default: enough to fill every queue",
    ),
    Key::new(
        "buffers",
        Number(1, limits::MAX_BUFFERS as u64),
        "The buffers in each pool, in place of `size`",
    ),
    Key::new(
        "buffer_size",
        Either(&[Text("9KiB"), Number(1, 65535)]),
        "The bytes in a buffer, with 128 of headroom. Default: 2176",
    ),
    Key::new(
        "cache_size",
        Number(0, 1 << 16),
        "The free buffers that each worker keeps. Default: 256",
    ),
    Key::new(
        "reserved",
        Number(0, limits::MAX_BUFFERS as u64),
        "The buffers in each pool for packets that a program's own modes hold on to. Default: 0",
    ),
    Key::new("hugepages", Switch, "Use hugepages if enough are free. Default: true"),
    Key::new("numa", Switch, "Put each pool on the NUMA node of its ports. Default: true"),
    Key::new("lock", Switch, "Keep ordinary pages out of swap. Default: true"),
];

const WORKERS: &[Key] = &[
    Key::new(
        "cpus",
        CPUS,
        "The CPUs to place queues on. Default: those allowed, but for the first",
    ),
    Key::new("place", List(&Table(PLACE)), "The workers, with their queues chosen by hand"),
    Key::new(
        "idle",
        Choice(&["sleep", "poll"]),
        "What a worker does without traffic. Default: sleep",
    ),
    Key::new(
        "burst",
        Number(1, MAX_BURST as u64),
        "The most packets to move at a time. Default: 32",
    ),
];

const PLACE: &[Key] = &[
    Key::new("cpus", CPUS, "The CPU of this worker, or several that it may move among").required(),
    Key::new(
        "queues",
        List(&Text("wan:0")),
        "Its queues, each PORT:QUEUE, or PORT for all of a port's",
    )
    .required(),
];

pub(super) const PORT: &[Key] = &[
    Key::new("driver", Text("af_packet"), "The driver"),
    Key::new("pci", Text("0000:03:00.0"), "The device's PCI address, in place of `driver`"),
    Key::new(
        "queues",
        Number(1, limits::MAX_QUEUES as u64),
        "The queues in each direction that is used. Default: 1",
    ),
    Key::new(
        "rx_depth",
        DEPTH,
        "The packets that a receive queue holds. Default: the driver's, or 512",
    ),
    Key::new(
        "tx_depth",
        DEPTH,
        "The packets that a transmit queue holds. Default: the driver's, or 512",
    ),
    Key::new(
        "mtu",
        Number(46, 65535),
        "The most bytes after the Ethernet header. Default: the device's",
    ),
    Key::new(
        "rss",
        Either(&[Table(RSS), Choice(&["any", "off"])]),
        "How packets are spread over the receive queues",
    ),
    Key::new("mac", MAC, "The port's own address. Default: the device's"),
    Key::new("peer_mac", MAC, "Where the modes that address frames send them"),
    Key::new("macs", List(&MAC), "More addresses and multicast groups to admit"),
    Key::new("vlans", List(&Number(0, 4095)), "The only VLANs to admit; 0 stands for no tag"),
    Key::new(
        "promiscuous",
        Switch,
        "Admit every address. Default: true, without `macs` or `all_multicast`",
    ),
    Key::new("all_multicast", Switch, "Admit every multicast group. Default: false"),
    Key::new("isolated", Switch, "Admit only what a rule sends to a queue. Default: false"),
    Key::new(
        "strip_vlan",
        Switch,
        "Take the outermost tag off each received frame. Default: false",
    ),
    Key::new(
        "verify_checksums",
        Switch,
        "Check received checksums, for the mode to see. Default: false",
    ),
    Key::new(
        "rules",
        List(&Either(&[RULE_TEXT, Table(RULE)])),
        "Flow rules. Of two with one priority, the first wins",
    ),
];

const RSS: &[Key] = &[
    Key::new("fields", List(&Choice(&FIELD_NAMES)), "What to hash. Default: ip, udp and tcp"),
    Key::new("symmetric", Switch, "Give both directions of a connection one queue. Default: false"),
    Key::new("inner", Switch, "Hash the innermost IP packet of a tunnel. Default: false"),
    Key::new(
        "only",
        List(&Choice(&["l3-src-only", "l3-dst-only", "l4-src-only", "l4-dst-only"])),
        "Hash one address, or one port, in place of both",
    ),
    Key::new(
        "key",
        Text("6d5a56da255b0ec2..."),
        "The Toeplitz key: 40 or 52 bytes in hexadecimal. Default: Microsoft's",
    ),
    Key::new(
        "table",
        List(&Number(0, limits::MAX_QUEUES as u64 - 1)),
        "The queue for each value of the hash's low bits: a power of two of them",
    ),
];

const FIELD_NAMES: [&str; crate::RssFields::NAMES.len()] = {
    let (mut names, mut nth) = ([""; crate::RssFields::NAMES.len()], 0);
    while nth < names.len() {
        names[nth] = crate::RssFields::NAMES[nth].0;
        nth += 1;
    }
    names
};

const RULE_TEXT: ValueType = Text("ingress pattern eth / ipv4 / end actions drop / end");
const RULE: &[Key] = &[
    Key::new("name", Text("no-dns"), "Its name in statistics. Default: its position, from 0"),
    Key::new("rule", RULE_TEXT, "The rule, in the words of testpmd's `flow create`").required(),
];

const FORWARD: &[Key] = &[
    Key::new("name", Text("uplink"), "Its name in statistics. Default: made from its ports"),
    Key::new("from", PORT_NAMES, "The port to receive from, or several"),
    Key::new(
        "match",
        Text("tcp port 80"),
        "The packets to take: a filter of tcpdump's, or a flow pattern. Default: all",
    ),
    Key::new("copy", Switch, "Leave those packets to the later forwards too. Default: false"),
    Key::new("sample", Number(1, 1 << 24), "Keep one in so many connections. Default: 1"),
    Key::new("decapsulate", Switch, "Take each packet out of its tunnel. Default: false"),
    Key::new("pop_vlan", Switch, "Take its outermost tag off. Default: false"),
    Key::new("push_vlan", Number(0, 4094), "Give it a tag with this id"),
    Key::new(
        "truncate",
        Number(14, limits::MAX_CAPTURED as u64),
        "Keep at most so many bytes of it",
    ),
    Key::new("to", PORT_NAMES, "The port to send on, or several"),
    Key::new(
        "spread",
        Choice(&["hash", "inner_hash", "copy"]),
        "How several outputs share the packets. Default: hash",
    ),
    Key::new("weights", Free, "The outputs' shares, by port: 1 to 1000. Default: 1"),
    Key::new("standby", PORT_NAMES, "Outputs that take the share of one that has lost its link"),
    Key::new(
        "return_after",
        Text("30s"),
        "How long an output must have its link again before its connections return. Default: 5s",
    ),
    Key::new("mode", Mode, "What to do to each packet. Default: io"),
    Key::new("bidirectional", Switch, "Forward the other way too. Default: false"),
];

const METRICS: &[Key] =
    &[Key::new("listen", Text("127.0.0.1:9184"), "The address and port").required()];
