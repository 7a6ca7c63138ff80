//! Hashes, against the published vectors and the definition.

use std::net::{IpAddr, SocketAddr};

use etherparse::PacketBuilder;
use pollmode_mbuf::{Caches, Hugepages, Pool, PoolConfig};
use pollmode_rss::{Block, Method, RssConfig, RssError, RssFields, RssKey, SoftRss, Toeplitz};
use proptest::prelude::*;

/// From Microsoft's RSS verification suite: source, destination, and the hash without and with ports.
const VECTORS: [(&str, &str, u32, u32); 4] = [
    ("66.9.149.187:2794", "161.142.100.80:1766", 0x323e_8fc2, 0x51cc_c178),
    ("199.92.111.2:14230", "65.69.140.83:4739", 0xd718_262a, 0xc626_b0ea),
    ("24.19.198.95:12898", "12.22.207.184:38024", 0xd2d0_a5de, 0x5c2b_394a),
    ("[3ffe:2501:200:1fff::7]:2794", "[3ffe:2501:200:3::1]:1766", 0x2cc1_8cd5, 0x4020_7d3d),
];

fn definition(key: &RssKey, input: &[u8]) -> u32 {
    let bit = |bytes: &[u8], index: usize| u32::from(bytes[index / 8] >> (7 - index % 8) & 1);
    let window =
        |start| (start..start + 32).fold(0, |window, index| window << 1 | bit(&key.0, index));
    (0..input.len() * 8)
        .filter(|&index| bit(input, index) == 1)
        .fold(0, |hash, index| hash ^ window(index))
}

/// Every method that this CPU has. One that fails its own check must not pass for absent.
fn methods(key: &RssKey) -> impl Iterator<Item = Toeplitz> {
    let present = |method: &Method| match method {
        #[cfg(target_arch = "x86_64")]
        Method::Gfni => is_x86_feature_detected!("gfni") && is_x86_feature_detected!("avx512vbmi"),
        #[cfg(target_arch = "x86_64")]
        Method::Clmul => is_x86_feature_detected!("pclmulqdq"),
        #[cfg(target_arch = "aarch64")]
        Method::Clmul => std::arch::is_aarch64_feature_detected!("aes"),
        method => *method == Method::Table,
    };
    Method::ALL
        .into_iter()
        .filter(present)
        .map(|method| Toeplitz::with_method(key, method).unwrap())
}

fn hash_all(toeplitz: &Toeplitz, inputs: &[[u8; 36]]) -> Vec<u32> {
    let mut hashes = vec![0; inputs.len()];
    for position in 0..Toeplitz::BLOCKS {
        let blocks: Vec<Block> = inputs.iter().map(|input| input.as_chunks().0[position]).collect();
        toeplitz.accumulate(position, &blocks, &mut hashes);
    }
    hashes
}

fn frame(source: SocketAddr, destination: SocketAddr, tcp: bool) -> Vec<u8> {
    let link = PacketBuilder::ethernet2([2; 6], [4; 6]);
    let network = match (source.ip(), destination.ip()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => link.ipv4(from.octets(), to.octets(), 64),
        (IpAddr::V6(from), IpAddr::V6(to)) => link.ipv6(from.octets(), to.octets(), 64),
        _ => unreachable!("one family at a time"),
    };
    let mut frame = Vec::new();
    if tcp {
        network.tcp(source.port(), destination.port(), 0, 0).write(&mut frame, &[0; 20]).unwrap();
    } else {
        network.udp(source.port(), destination.port()).write(&mut frame, &[0; 20]).unwrap();
    }
    frame
}

fn published_frames(tcp: bool) -> Vec<Vec<u8>> {
    VECTORS
        .iter()
        .map(|(from, to, ..)| frame(from.parse().unwrap(), to.parse().unwrap(), tcp))
        .collect()
}

fn hashes(config: &RssConfig, frames: &[Vec<u8>]) -> Vec<Option<u32>> {
    let mut shape = PoolConfig::new(128);
    shape.placement.hugepages = Hugepages::Never;
    let (pool, mut caches) = (Pool::new(shape).unwrap(), Caches::default());
    let mut packets = pollmode_mbuf::Burst::new(128);
    for frame in frames {
        packets.push(caches.of(&pool).alloc_copy(frame).unwrap()).unwrap();
    }
    // Rules may have parsed the burst before.
    let [read, parsed] = [(); 2].map(|()| {
        SoftRss::new(config, 4).unwrap().set_hashes(&mut packets, 0);
        let hashes: Vec<_> = packets.iter().map(pollmode_mbuf::Mbuf::hash).collect();
        packets.iter_mut().for_each(|packet| packet.set_hash(0));
        packets.parse();
        hashes
    });
    assert_eq!(read, parsed);
    read
}

#[test]
fn every_method_gives_the_published_vectors() {
    for (frame, (.., without_ports, with_ports)) in published_frames(false).iter().zip(VECTORS) {
        let tuple = if frame[12] == 0x08 { &frame[26..38] } else { &frame[22..58] };
        let mut inputs = [[0; 36]; 2];
        inputs[0][..tuple.len() - 4].copy_from_slice(&tuple[..tuple.len() - 4]);
        inputs[1][..tuple.len()].copy_from_slice(tuple);
        for toeplitz in methods(&RssKey::default()) {
            assert_eq!(hash_all(&toeplitz, &inputs), [without_ports, with_ports], "{toeplitz:?}");
        }
    }
}

#[test]
fn the_fields_decide_whether_ports_count() {
    let (addresses, ports) =
        (VECTORS.map(|vector| Some(vector.2)), VECTORS.map(|vector| Some(vector.3)));
    for (fields, udp, tcp) in [
        (RssFields::IP, addresses, addresses),
        (RssFields::IP | RssFields::UDP, ports, addresses),
        (RssFields::TCP, [None; 4], ports),
    ] {
        // More than one batch, with both families in each.
        let frames: Vec<_> =
            [false, true].repeat(9).into_iter().flat_map(published_frames).collect();
        assert_eq!(
            hashes(&RssConfig::new(fields), &frames),
            [udp, tcp].concat().repeat(9),
            "{fields}"
        );
    }
}

#[test]
fn every_fragment_hashes_on_addresses_alone() {
    let whole = published_frames(false);
    for place in [[0x20, 0], [0x20, 9], [0, 9]] {
        let mut v4 = whole[0].clone();
        v4[20..22].copy_from_slice(&place);
        let mut v6 = whole[3].clone();
        (v6[19], v6[20]) = (v6[19] + 8, 44);
        v6.splice(54..54, [17, 0, 0, place[1] << 3 | place[0] >> 5, 0, 0, 0, 1]);
        assert_eq!(
            hashes(&RssConfig::new(RssFields::all()), &[v4, v6]),
            [Some(VECTORS[0].2), Some(VECTORS[3].2)]
        );
    }
}

#[test]
fn an_absent_hash_is_not_zero_and_leads_to_queue_zero() {
    let nowhere = "0.0.0.0:0".parse().unwrap();
    let mut config = RssConfig::new(RssFields::all());
    assert_eq!(
        hashes(&config, &[vec![0; 60], vec![], frame(nowhere, nowhere, false)]),
        [None, None, Some(0)]
    );
    config.table = Some(vec![3, 2]);
    let soft_rss = SoftRss::new(&config, 4).unwrap();
    assert_eq!([None, Some(0), Some(7)].map(|hash| soft_rss.queue(hash)), [0, 3, 2]);
}

#[test]
fn tables_default_to_128_entries_and_bad_ones_are_refused() {
    let mut config = RssConfig::new(RssFields::IP);
    assert_eq!(
        config.effective_table(3).unwrap(),
        (0..128).map(|entry| entry % 3).collect::<Vec<_>>()
    );
    config.table = Some(vec![0, 1, 2]);
    assert_eq!(config.effective_table(3), Err(RssError::TableSize(3)));
    config.table = Some(vec![0, 3]);
    assert!(matches!(
        config.effective_table(3),
        Err(RssError::NoSuchQueue { queue: 3, queues: 3, .. })
    ));
}

proptest! {
    #[test]
    fn every_method_matches_the_definition(key: [u8; 40], inputs in prop::collection::vec(any::<[u8; 36]>(), 0..20)) {
        let expected: Vec<_> = inputs.iter().map(|input| definition(&RssKey(key), input)).collect();
        for toeplitz in methods(&RssKey(key)) {
            prop_assert_eq!(&hash_all(&toeplitz, &inputs), &expected, "{:?}", toeplitz);
        }
    }

    #[test]
    fn a_hash_does_not_depend_on_the_rest_of_the_burst(
        flows in prop::collection::vec(any::<([([u8; 4], u16); 2], bool)>(), 1..100),
        fields in prop::sample::select(vec![RssFields::IP, RssFields::UDP, RssFields::TCP, RssFields::all()]),
        symmetric: bool,
    ) {
        let mut config = RssConfig::new(fields);
        config.symmetric = symmetric;
        let mut frames: Vec<_> = flows.into_iter().map(|([from, to], tcp)| frame(from.into(), to.into(), tcp)).collect();
        let alone = hashes(&config, &frames);
        frames.insert(0, vec![0; 60]);
        prop_assert_eq!(&hashes(&config, &frames)[1..], &alone[..]);
    }

    #[test]
    fn a_symmetric_hash_is_the_same_in_both_directions(v4: [[u8; 4]; 2], v6: [[u8; 16]; 2], ports: [u16; 2], tcp: bool) {
        let mut config = RssConfig::new(RssFields::all());
        config.symmetric = true;
        for hosts in [v4.map(IpAddr::from), v6.map(IpAddr::from)] {
            let (one, other) = (SocketAddr::new(hosts[0], ports[0]), SocketAddr::new(hosts[1], ports[1]));
            let hashes = hashes(&config, &[frame(one, other, tcp), frame(other, one, tcp)]);
            prop_assert!(hashes[0].is_some() && hashes[0] == hashes[1]);
        }
    }
}

#[test]
fn a_symmetric_hash_spreads_addresses_and_ports_that_count_up_together() {
    let mut config = RssConfig::new(RssFields::all());
    config.symmetric = true;
    let server = SocketAddr::from(([198, 51, 100, 7], 443));
    let client = |nth: u8| SocketAddr::from(([10, 0, 0, nth], 0x8000 + u16::from(nth)));
    let frames: Vec<_> = (0..128).map(|nth| frame(client(nth), server, true)).collect();
    let mut by_queue = [0; 4];
    for hash in hashes(&config, &frames) {
        by_queue[hash.unwrap() as usize % 4] += 1;
    }
    assert!(by_queue.iter().all(|flows| (16..=48).contains(flows)), "{by_queue:?}");
}

#[test]
fn a_key_has_40_or_52_bytes() {
    let bytes: [u8; 52] = std::array::from_fn(|index| index as u8 + 1);
    let with = |len: usize| {
        let digits: Vec<_> =
            bytes.iter().cycle().take(len).map(|byte| format!("{byte:02x}")).collect();
        RssConfig::new(RssFields::IP).with_hex_key(&digits.join(":"))
    };
    assert!((0..60).filter(|&len| with(len).is_some()).eq([40, 52]));
    let (short, mut long) = (with(40).unwrap(), with(52).unwrap());
    assert_eq!((short.key_len(), long.key_len(), long.effective_long_key()), (40, 52, bytes));
    assert_eq!(short.effective_long_key()[..], [&bytes[..40], &[0; 12]].concat());
    assert_eq!(short.effective_key(), long.effective_key());
    long.symmetric = true;
    assert_eq!(long.effective_long_key()[..], [1, 2].repeat(26));
}
