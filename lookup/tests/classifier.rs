//! The classifier against a scan of its rules, and its errors.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;

use fastrand::Rng;
use pollmode_lookup::{
    Classifier, ClassifierError, ClassifierRule, IpNet, MAX_CLASSIFIER_RULES, RuleHandle,
};
use pollmode_mbuf::MAX_BURST;
use pollmode_mbuf::header::{FiveTuple, FlowKey, protocol};

struct Naive {
    priority: u32,
    prefixes: [Option<IpNet>; 2],
    ports: [RangeInclusive<u16>; 2],
    protocol: Option<u8>,
    /// A newer rule has a higher one.
    value: usize,
}

/// Few bits are set, so that prefixes nest.
fn address(dice: &mut Rng, is_ipv4: bool) -> IpAddr {
    let bits = (0..3).fold(0, |bits, _| bits | 1_u128 << dice.u32(..128));
    let folded = (0..4).fold(0, |all, word| all | (bits >> (32 * word)) as u32);
    let flip = if dice.u8(..8) == 0 { u128::MAX } else { 0 };
    if is_ipv4 {
        Ipv4Addr::from(folded ^ flip as u32).into()
    } else {
        Ipv6Addr::from(bits ^ flip).into()
    }
}

fn port(dice: &mut Rng) -> u16 {
    [0, 1, 255, 256, 32767, 32768, 65535, dice.u16(..)][dice.usize(..8)]
}

impl Naive {
    fn random(dice: &mut Rng, value: usize) -> Self {
        let is_ipv4 = dice.bool();
        let protocol = [None, Some(protocol::TCP), Some(protocol::UDP), Some(255)][dice.usize(..4)];
        let prefixes = [(); 2].map(|()| {
            let len = dice.u8(..=if is_ipv4 { 32 } else { 128 });
            (dice.u8(..8) > 0).then(|| IpNet::new_assert(address(dice, is_ipv4), len))
        });
        let ports = [(); 2].map(|()| {
            let (one, other) = (port(dice), port(dice));
            if protocol == Some(255) || dice.u8(..4) == 0 {
                0..=u16::MAX
            } else {
                one.min(other)..=one.max(other)
            }
        });
        // Wide rules mostly lose, or they would hide the rest.
        let fixed: u32 = prefixes
            .iter()
            .flatten()
            .map(|net| 4 * u32::from(net.prefix_len()) / u32::from(net.max_prefix_len()))
            .sum();
        Self { priority: u32::MAX - fixed - dice.u32(..2), prefixes, ports, protocol, value }
    }

    fn rule(&self) -> ClassifierRule {
        let mut rule = ClassifierRule::default().priority(self.priority);
        rule = rule.source_ports(self.ports[0].clone()).destination_ports(self.ports[1].clone());
        rule = self.prefixes[0].into_iter().fold(rule, ClassifierRule::source);
        rule = self.prefixes[1].into_iter().fold(rule, ClassifierRule::destination);
        self.protocol.into_iter().fold(rule, ClassifierRule::protocol)
    }

    fn matches(&self, flow: &FiveTuple) -> bool {
        self.protocol.is_none_or(|protocol| protocol == flow.protocol)
            && [flow.source, flow.destination].iter().enumerate().all(|(side, end)| {
                self.prefixes[side].is_none_or(|prefix| prefix.contains(&end.ip()))
                    && self.ports[side].contains(&end.port())
            })
    }

    /// A key at or just past the rule's edges.
    fn key_near(&self, dice: &mut Rng) -> FlowKey {
        let is_ipv4 =
            self.prefixes.iter().flatten().next().map_or(dice.bool(), |net| net.addr().is_ipv4());
        let [source, destination] = [0, 1].map(|side| {
            let other = address(dice, is_ipv4);
            let addresses = self.prefixes[side]
                .map_or([other; 4], |net| [net.network(), net.addr(), net.broadcast(), other]);
            let (first, last) = self.ports[side].clone().into_inner();
            let ports =
                [first, last, first.midpoint(last), first.wrapping_sub(1), last.wrapping_add(1)];
            (addresses[dice.usize(..4)], ports[dice.usize(..5)]).into()
        });
        let protocol = self.protocol.filter(|_| dice.u8(..8) > 0).unwrap_or(dice.u8(..));
        FiveTuple { source, destination, protocol }.into()
    }
}

/// Returns how many keys matched.
fn check(classifier: &Classifier<usize>, rules: &[(RuleHandle, Naive)], dice: &mut Rng) -> usize {
    let key = |dice: &mut Rng| {
        rules
            .get(dice.usize(..=rules.len() * 9 / 8))
            .map_or(FlowKey::default(), |(_, rule)| rule.key_near(dice))
    };
    let keys: Vec<_> =
        (0..[0, 1, 32, 45, 100, MAX_BURST][dice.usize(..6)]).map(|_| key(dice)).collect();
    let matches = classifier.lookup(&keys);
    for (position, (key, found)) in keys.iter().zip(matches.iter()).enumerate() {
        let flow = key.five_tuple();
        let matching =
            rules.iter().filter(|(_, rule)| flow.is_some_and(|flow| rule.matches(&flow)));
        let best =
            matching.map(|(_, rule)| (rule.priority, &rule.value)).min().map(|(_, value)| value);
        assert_eq!((found, matches.get(position)), (best, best), "{key:?}");
    }
    assert_eq!((matches.iter().len(), matches.get(keys.len())), (keys.len(), None));
    assert_eq!(classifier.len(), rules.len());
    matches.iter().flatten().count()
}

#[test]
fn it_agrees_with_a_scan_through_inserts_and_removals() {
    let mut matched = 0;
    for seed in 0..12 {
        let mut dice = Rng::with_seed(seed);
        let first: Vec<_> = (0..[0, 20, 1500][seed as usize % 3])
            .map(|value| Naive::random(&mut dice, value))
            .collect();
        let mut classifier =
            Classifier::new(first.iter().map(|rule| (rule.rule(), rule.value))).unwrap();
        let mut handles: Vec<_> =
            classifier.iter().map(|(handle, _, &value)| (value, handle)).collect();
        handles.sort_by_key(|&(value, _)| value);
        let mut rules: Vec<_> = handles.into_iter().map(|(_, handle)| handle).zip(first).collect();
        for step in 0..1200 {
            if step % 40 == 0 {
                matched += check(&classifier, &rules, &mut dice);
            }
            if !rules.is_empty() && dice.u8(..10) < if step < 700 { 3 } else { 9 } {
                let (handle, rule) = rules.swap_remove(dice.usize(..rules.len()));
                assert_eq!(classifier.remove(handle), Some(rule.value));
            } else {
                let rule = Naive::random(&mut dice, 2000 + step);
                rules.push((classifier.insert(rule.rule(), rule.value).unwrap(), rule));
            }
        }
    }
    assert!(matched > 10_000, "only {matched} keys matched");
}

#[test]
fn a_handle_removes_its_own_rule_once_and_not_from_a_clone() {
    let flow = FiveTuple {
        source: "[::1]:1".parse().unwrap(),
        destination: "[::2]:2".parse().unwrap(),
        protocol: 6,
    };
    let mut classifier = Classifier::default();
    let old = classifier.insert(ClassifierRule::default(), "old").unwrap();
    let clone = classifier.clone();
    assert_eq!((classifier.remove(old), classifier.remove(old)), (Some("old"), None));
    classifier.insert(ClassifierRule::default(), "new").unwrap();
    assert_eq!(classifier.remove(old), None);
    assert_eq!(
        [&clone, &classifier].map(|each| each.lookup(&[flow.into()]).get(0)),
        [Some(&"old"), Some(&"new")]
    );
}

#[test]
fn a_bad_rule_is_refused_with_its_position_and_the_remedy() {
    let any = ClassifierRule::default;
    let mixed =
        any().source("10.0.0.0/8".parse().unwrap()).destination("fd00::/8".parse().unwrap());
    for (rule, message) in [
        (
            mixed,
            "no packet goes from 10.0.0.0/8 to fd00::/8; make one rule for IPv4 and one for IPv6",
        ),
        (
            any().source_ports(RangeInclusive::new(90, 80)),
            "there is no port from 90 to 80; put the lower one first",
        ),
        (
            any().protocol(1).destination_ports(8..=8),
            "ports are matched for TCP and UDP, and not for protocol 1; leave them out",
        ),
    ] {
        let mut classifier = Classifier::default();
        assert_eq!(classifier.insert(rule.clone(), ()).unwrap_err().to_string(), message);
        assert!(classifier.is_empty());
        let error = Classifier::new([(any(), ()), (rule, ())]).unwrap_err();
        assert_eq!(error.to_string(), format!("rule 1: {message}"));
    }
}

#[test]
fn a_full_classifier_says_so_until_a_rule_is_removed() {
    let rule = |nth: usize| {
        ClassifierRule::default().source(IpNet::new_assert(Ipv4Addr::from(nth as u32).into(), 32))
    };
    let mut classifier =
        Classifier::new((0..MAX_CLASSIFIER_RULES).map(|nth| (rule(nth), ()))).unwrap();
    assert!(classifier.memory() < 150 * MAX_CLASSIFIER_RULES);
    assert_eq!(classifier.insert(rule(0), ()), Err(ClassifierError::Full));
    let (handle, ..) = classifier.iter().next().unwrap();
    classifier.remove(handle);
    assert!(classifier.insert(rule(0), ()).is_ok());
}
