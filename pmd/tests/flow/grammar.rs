//! The grammar, the typed form, and the limits.

use std::net::Ipv4Addr;

use pollmode::flow::{Action, Field, Layer, Rule};
use pollmode::limits::MAX_RULES;
use pollmode::{Config, Plan, Port, PortConfig, RssFields, Runtime};

use crate::changes::rule;

fn with_port(test: impl FnOnce(&Port)) {
    let (mut config, mut port) = (Config::default(), PortConfig::default());
    port.rx_queues = 2;
    config.add_port("net_ring0".parse().unwrap(), port);
    test(&Runtime::start(Plan::new(config).unwrap()).unwrap().ports()[0]);
}

#[test]
fn text_and_types_say_the_same() {
    let typed = [
        Layer::Eth.into(),
        Layer::Ipv4.into(),
        Field::IPV4_SRC.prefix(Ipv4Addr::new(10, 1, 0, 0), 16),
        Field::IPV4_TOS.masked(0x10, 0xfc),
        Layer::Udp.into(),
        Field::UDP_SRC.is(8),
        Field::UDP_DST.within(5..=9),
    ];
    let text = "eth / void / ipv4 tos spec 0x10 src spec 10.1.0.0 tos mask 0xfc src prefix 16 / udp src is 010 dst spec 5 dst last 9";
    let actions = [Action::Mark(3), Action::rss(RssFields::IPV4 | RssFields::UDP, vec![1, 0])];
    assert_eq!(
        rule(text, "mark id 3 / rss types ipv4 udp end queues 1 0 end"),
        Rule::new(typed, actions)
    );
}

#[test]
fn an_error_names_the_word_and_what_may_stand_there() {
    for (text, wrong, message) in [
        ("pattern end", "pattern", "expected: group, priority, ingress"),
        ("user_id 1 pattern end", "user_id", "`user_id` is not supported"),
        ("priority 4294967296", "4294967296", "<0 to 4294967295>"),
        (
            "ingress pattern eth / ecpri",
            "ecpri",
            "not supported; expected: end, vlan, arp_eth_ipv4, pppoes, ipv4",
        ),
        ("ingress pattern tcp / ipv4 / end", "ipv4", "expected: end, void"),
        (
            "ingress pattern vxlan / ipv4 / gre / end",
            "gre",
            "expected: end, udp, tcp, sctp, icmp, icmp6, esp, void",
        ),
        (
            "ingress pattern end actions raw_encap ipv4 / end_set",
            "ipv4",
            "expected: index, end_set, eth, void",
        ),
        (
            "ingress pattern end actions raw_encap eth / mpls / ipv4",
            "ipv4",
            "expected: end_set, eth, vlan, void",
        ),
        (
            "ingress pattern end actions vxlan_encap ip-src 1.1.1.1 ip-version ipv6",
            "ipv6",
            "expected: ipv4",
        ),
        ("ingress pattern udp dst 53", "53", "expected: is, spec, mask, last, prefix"),
        ("ingress pattern udp dst is 65536", "65536", "<0 to 65535>"),
        ("ingress pattern vlan vid is 4096", "4096", "<0 to 4095>"),
        ("ingress pattern ipv4 src is 10.0.0.256", "10.0.0.256", "<IPv4 address>"),
        ("ingress pattern ipv4 src prefix 33", "33", "within the field's bits"),
        ("ingress pattern eth end", "end", "expected: src, dst, type, /"),
        (
            "ingress pattern end actions drop / queue index 1 / end",
            "queue",
            "expected: end, count, mark, flag, age, meter, set_mac_src",
        ),
        ("ingress pattern end actions drop /", "", "ends too early"),
        ("ingress pattern end actions drop / end again", "again", "the rule has ended"),
    ] {
        let error = text.parse::<Rule>().unwrap_err();
        assert!(
            &text[error.span.clone()] == wrong && error.to_string().contains(message),
            "{text}: {error}"
        );
    }
}

#[test]
fn a_rule_that_cannot_work_is_refused_and_takes_no_id() {
    with_port(|port| {
        let ragged = "ipv6 src spec ::1 src last ffff:: dst spec ::1 dst last ffff::";
        for (rule, message) in [
            (rule("eth", "queue index 2"), "names queue 2, but the port has 2"),
            (rule("eth", "rss queues 0 7 end"), "names queue 7"),
            (rule("eth", "jump group 0"), "jump to a higher one"),
            (rule("ipv4 proto is 6 / udp", "drop"), "no frame can match"),
            (rule("udp dst spec 9 dst last 5", "drop"), "no frame can match"),
            (rule(ragged, "drop"), "over 1024 prefixes"),
            (rule("eth", "vxlan_encap"), "it has no headers"),
            (rule("eth", "of_push_vlan ethertype 0x800"), "a tag's type is"),
            (Rule::new([Field::VXLAN_VNI.is(1).inner()], []), "sees into one tunnel"),
            (Rule::new([Field::VLAN_VID.is(4096)], []), "`vlan vid` has 12 bits"),
            (Rule::new([], [Action::Drop, Action::Queue(0)]), "both `drop` and `queue`"),
        ] {
            let errors = [port.check_rule(&rule).unwrap_err(), port.add_rule(rule).unwrap_err()];
            assert!(errors.iter().all(|error| error.to_string().contains(message)), "{errors:?}");
        }
        assert_eq!(port.add_rule(rule("eth", "queue index 1")), Ok(0));
        assert!(port.rule_hits(0).is_err() && port.remove_rule(1).is_err());

        let mut fewer = port.info().config;
        fewer.rx_queues = 1;
        port.stop();
        assert!(
            port.configure(fewer)
                .unwrap_err()
                .to_string()
                .contains("rule 0: the rule names queue 1")
        );
        assert_eq!(port.info().config.rx_queues, 2);
    });
}

#[test]
fn the_limits_are_enforced() {
    with_port(|port| {
        let exact = |nth: u32| Rule::new([Field::IPV4_SRC.is(nth.into())], [Action::Drop]);
        (0..MAX_RULES as u32).for_each(|nth| assert_eq!(port.add_rule(exact(nth)), Ok(nth)));
        assert!(port.add_rule(exact(0)).unwrap_err().to_string().contains("250000 rules"));
        port.remove_rule(7).unwrap();
        assert_eq!(port.add_rule(exact(0)), Ok(MAX_RULES as u32));

        port.clear_rules();
        // Without the port's first bit, none is a prefix.
        let masked = |mask| Rule::new([Field::UDP_DST.masked(0, mask)], [Action::Drop]);
        (1..=4096).for_each(|mask| assert!(port.add_rule(masked(mask)).is_ok()));
        assert!(
            port.add_rule(masked(4097)).unwrap_err().to_string().contains("4096 different masks")
        );
        port.add_rule(masked(1)).unwrap();
        port.remove_rule(port.rules()[1].id).unwrap();
        port.add_rule(masked(4097)).unwrap();
        for (source, destination) in
            (0..=128).flat_map(|one| (0..=64).map(move |other| (one, other)))
        {
            let address = std::net::Ipv6Addr::LOCALHOST;
            let pattern = [
                Field::IPV6_SRC.prefix(address, source),
                Field::IPV6_DST.prefix(address, destination),
            ];
            port.add_rule(Rule::new(pattern, [Action::Drop])).unwrap();
        }

        port.clear_rules();
        let ranges = rule("udp src spec 1 src last 65534 dst spec 1 dst last 65534", "drop");
        let refusal =
            std::iter::repeat_with(|| port.add_rule(ranges.clone())).find_map(Result::err).unwrap();
        assert!(
            refusal.to_string().contains("1000000 prefixes")
                && port.rules().len() == 1_000_000 / 900
        );
    });
}
