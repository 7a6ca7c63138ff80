//! The route table, against a list that is searched from end to end.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::atomic::{AtomicBool, Ordering};

use pollmode_lookup::{IpNet, MAX_NEXT_HOP, MAX_ROUTES, RouteTable};
use pollmode_mbuf::header::{FiveTuple, FlowKey};

fn key(source: IpAddr, destination: IpAddr) -> FlowKey {
    FiveTuple { source: (source, 1).into(), destination: (destination, 2).into(), protocol: 17 }
        .into()
}

fn net(text: &str) -> IpNet {
    text.parse().unwrap()
}

/// One of few values in each byte, so that prefixes nest, and those of the two versions begin alike.
fn address(dice: &mut fastrand::Rng) -> IpAddr {
    let mut bytes = [[0, 0x55, 0xff][dice.usize(..3)]; 16];
    for _ in 0..dice.usize(..3) {
        let within = [4, 16][dice.usize(..2)];
        bytes[dice.usize(..within)] ^= 1 << dice.u8(..8);
    }
    if dice.bool() {
        bytes.into()
    } else {
        Ipv4Addr::from(*bytes.first_chunk::<4>().unwrap()).into()
    }
}

/// Any value in one byte, so that its node outgrows a cache line.
fn crowded_address(dice: &mut fastrand::Rng) -> IpAddr {
    let any = dice.u8(..);
    match dice.u8(..3) {
        0 => [0x55, 0x55, any, 0x55].into(),
        1 => [0x55, 0x55, 0x55, any].into(),
        _ => Ipv6Addr::from(u128::from(any) << 80).into(),
    }
}

/// The first and last addresses of `prefix`, and those on either side.
fn edges(prefix: IpNet) -> [IpAddr; 4] {
    let step = |address: IpAddr, by: i32| match address {
        IpAddr::V4(v4) => IpAddr::V4(v4.to_bits().wrapping_add_signed(by).into()),
        IpAddr::V6(v6) => IpAddr::V6(v6.to_bits().wrapping_add_signed(by.into()).into()),
    };
    let (first, last) = (prefix.network(), prefix.broadcast());
    [step(first, -1), first, last, step(last, 1)]
}

#[test]
fn it_agrees_with_a_list_through_inserts_and_removals() {
    for seed in 0..12 {
        let (mut dice, mut table) = (fastrand::Rng::with_seed(seed), RouteTable::new().unwrap());
        let mut list = BTreeMap::<IpNet, u32>::new();
        let address = if seed % 3 == 0 { crowded_address } else { address };
        for step in 0..900 {
            let at = address(&mut dice);
            let mut prefix =
                IpNet::new(at, dice.u8(..=IpNet::from(at).prefix_len())).unwrap().trunc();
            // It fills, and then empties.
            if dice.u32(..600) < step {
                if !list.is_empty() && dice.u8(..8) > 0 {
                    prefix = *list.keys().nth(dice.usize(..list.len())).unwrap();
                }
                assert_eq!(table.remove(prefix), list.remove(&prefix), "seed {seed}");
            } else {
                let hop = [0, MAX_NEXT_HOP, dice.u32(..MAX_NEXT_HOP)][dice.usize(..3)];
                assert_eq!(
                    table.insert(prefix, hop).unwrap(),
                    list.insert(prefix, hop),
                    "seed {seed}"
                );
            }
            let others: Vec<_> = (0..dice.usize(..80)).map(|_| address(&mut dice)).collect();
            let addresses = [&edges(prefix)[..], &others].concat();
            let longest = |address: &IpAddr| {
                let holding = list.iter().filter(|(prefix, _)| prefix.contains(address));
                holding.max_by_key(|(prefix, _)| prefix.prefix_len()).map(|(_, &hop)| hop)
            };
            let expected: Vec<_> = addresses.iter().map(longest).collect();
            let other_end = |address| edges(IpNet::new(address, 1).unwrap())[0];
            let keys: Vec<_> = addresses.iter().map(|&to| key(other_end(to), to)).collect();
            assert_eq!(table.lookup(&keys), expected, "seed {seed}, after {prefix}");
            let reversed: Vec<_> = keys.iter().map(FlowKey::reversed).collect();
            assert_eq!(table.lookup_sources(&reversed), expected, "seed {seed}");
            assert_eq!(
                (table.find(addresses[1]), table.get(prefix)),
                (expected[1], list.get(&prefix).copied())
            );
        }
        assert_eq!(table.routes(), Vec::from_iter(list));
    }
}

#[test]
fn a_packet_that_is_not_ip_has_no_route_even_by_default() {
    let mut table = RouteTable::new().unwrap();
    table.insert(net("0.0.0.0/0"), 4).unwrap();
    table.insert(net("::/0"), 6).unwrap();
    let (v4, v6) = (Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into());
    let keys = [key(v4, v4), FlowKey::default(), key(v6, v6)];
    assert_eq!(table.lookup(&keys), [Some(4), None, Some(6)]);
    assert_eq!(table.lookup(&keys.repeat(1000)), [Some(4), None, Some(6)].repeat(1000));
    assert_eq!(table.lookup(&[]), []);
}

#[test]
fn what_is_refused_says_why_and_changes_nothing() {
    let table = RouteTable::with_limit(2).unwrap();
    let refusal = |prefix, hop| table.insert(net(prefix), hop).unwrap_err().to_string();
    assert!(refusal("10.1.2.3/16", 1).ends_with("the prefix that holds it is `10.1.0.0/16`"));
    assert!(
        refusal("10.0.0.0/8", MAX_NEXT_HOP + 1).starts_with("next hop 8388608 is above 8388607")
    );
    table.insert(net("10.0.0.0/8"), 1).unwrap();
    table.insert(net("2001:db8::/32"), 2).unwrap();
    assert!(refusal("10.1.0.0/16", 3).starts_with("the table is full, with its limit of 2 routes"));
    assert_eq!((table.len(), table.find([10, 1, 0, 1].into())), (2, Some(1)));
    assert_eq!(table.insert(net("10.0.0.0/8"), 5).unwrap(), Some(1));
    table.remove(net("10.0.0.0/8"));
    assert_eq!(table.insert(net("10.1.0.0/16"), 3).unwrap(), None);
    let refusal = RouteTable::with_limit(MAX_ROUTES + 1).unwrap_err();
    assert!(refusal.to_string().ends_with("the most is 16777216"));
}

/// A host route that shares no node with any other.
fn lone_host(nth: u16) -> IpAddr {
    Ipv6Addr::new(nth, 1, 2, 3, 4, 5, 6, 7).into()
}

#[test]
fn it_grows_as_needed_and_routes_that_come_and_go_use_the_same_memory() {
    let (table, mut most) = (RouteTable::new().unwrap(), 0);
    for round in 0..10 {
        let hosts = || (0..6000).map(|nth| (lone_host(6000 * round + nth), u32::from(nth)));
        hosts().for_each(|(host, hop)| assert_eq!(table.insert(host.into(), hop).unwrap(), None));
        assert!(hosts().all(|(host, hop)| table.find(host) == Some(hop)));
        most = most.max(table.memory());
        assert!(hosts().all(|(host, hop)| table.remove(host.into()) == Some(hop)));
    }
    // Each of 6,000 routes takes 14 nodes of 64 bytes.
    assert!((6 << 20..7 << 20).contains(&most), "{most}");
}

#[test]
fn a_reader_gets_the_old_answer_or_the_new_while_nodes_are_used_again() {
    const HOSTS: u16 = 300;
    let (table, is_done) = (RouteTable::new().unwrap(), AtomicBool::new(false));
    table.insert(net("::/0"), MAX_NEXT_HOP).unwrap();
    let keys: Vec<_> = (0..HOSTS).map(|nth| key(lone_host(nth), lone_host(nth))).collect();
    std::thread::scope(|scope| {
        let reader = scope.spawn(|| {
            let mut table = table.clone();
            while !is_done.load(Ordering::Relaxed) {
                for (own, &found) in (0..).zip(table.lookup(&keys)) {
                    assert!(
                        found == Some(own) || found == Some(MAX_NEXT_HOP),
                        "{own} got {found:?}"
                    );
                }
            }
        });
        for nth in (0..HOSTS).cycle().take(20_000).take_while(|_| !reader.is_finished()) {
            table.insert(lone_host(nth).into(), nth.into()).unwrap();
            table.remove(lone_host((nth + HOSTS / 2) % HOSTS).into());
        }
        is_done.store(true, Ordering::Relaxed);
    });
}
