//! Making fragments, and putting them together.

use std::time::Duration;

use pollmode::header::{FragmentError, Frame, Headers};
use pollmode::ip::{self, FragmentPorts, Reassembler};
use pollmode::testkit::Bench;
use pollmode::{Burst, Caches, Hugepages, Pool, PoolConfig};
use pollmode_testbed::allocations::forbidden;
use pollmode_testbed::frames::noise;
use pollmode_testbed::host::program;
use pollmode_testbed::require;
use pollmode_testbed::tshark::dissected;

use crate::{assert_balanced, connected};

fn datagram(is_ipv6: bool, id: u16, len: usize) -> Vec<u8> {
    let ends =
        if is_ipv6 { ["[fd00::1]:5000", "[fd00::2]:9"] } else { ["10.0.0.1:5000", "10.0.0.2:9"] };
    let [from, to] = ends.map(|end| end.parse().unwrap());
    Frame::udp(from, to, &noise(id.into(), len)).fragmentable(id).vlan(5).to_vec()
}

fn try_cut(frame: &[u8], mtu: u16, id: u32, buffers: u32) -> Result<Vec<Vec<u8>>, FragmentError> {
    let mut config = PoolConfig::new(buffers);
    config.placement.hugepages = Hugepages::Never;
    let (pool, mut caches, mut fragments) =
        (Pool::new(config).unwrap(), Caches::default(), Burst::new(512));
    let cache = caches.of(&pool);
    let outcome = cache.alloc_copy(frame).unwrap().fragment(mtu, id, cache, &mut fragments);
    assert_eq!(outcome.is_err(), fragments.is_empty());
    outcome.map(|()| fragments.iter().map(pollmode::Mbuf::to_vec).collect())
}

fn cut(frame: &[u8], mtu: u16) -> Vec<Vec<u8>> {
    try_cut(frame, mtu, 7, 256).unwrap()
}

fn reassembling() -> Bench {
    let mut app = connected(["net_null0", "net_null1"]);
    let reassembler = Reassembler::new(&mut app);
    app.stage_with(
        move |_| reassembler.clone(),
        |state, burst, worker| forbidden(|| state.reassemble(burst, worker)),
    )
    .every(ip::TICK, Reassembler::tick);
    Bench::new(app).unwrap()
}

fn feed<'a>(bench: &mut Bench, frames: impl IntoIterator<Item = &'a Vec<u8>>) -> Vec<Vec<u8>> {
    frames.into_iter().for_each(|frame| _ = bench.feed(0, frame.clone()));
    bench.run().sent(1).into_iter().map(Vec::from).collect()
}

#[test]
fn tshark_puts_our_fragments_together() {
    require!(program("tshark"));
    let mut twice = cut(&datagram(false, 1, 8000), 1500)
        .iter()
        .flat_map(|piece| cut(piece, 576))
        .collect::<Vec<_>>();
    assert!(twice.iter().all(|piece| piece.len() <= 18 + 576));
    twice.extend(cut(&datagram(true, 2, 8001), 1280));
    let whole: Vec<_> = dissected(&twice, &["udp.length", "udp.checksum.status"])
        .into_iter()
        .filter(|line| line.contains("udp"))
        .collect();
    assert!(
        whole.len() == 2 && whole[0].ends_with(" 8008 1") && whole[1].ends_with(" 8009 1"),
        "{whole:?}"
    );
}

#[test]
fn each_fragment_has_the_options_and_extensions_that_it_should() {
    let mut old =
        Frame::udp("10.0.0.1:1".parse().unwrap(), "10.0.0.2:1".parse().unwrap(), &[1; 100])
            .fragmentable(1)
            .to_vec();
    // A route to record, which is not copied, and a router alert, which is.
    old.splice(34..34, [7, 3, 4, 1, 0x94, 4, 0, 0]);
    (old[14], old[17]) = (0x47, old[17] + 8);
    let pieces = cut(&old, 100);
    assert_eq!(
        [&pieces[0][34..42], &pieces[1][34..42]],
        [&old[34..42], &[1, 1, 1, 1, 0x94, 4, 0, 0]]
    );

    let mut new =
        Frame::udp("[fd00::1]:1".parse().unwrap(), "[fd00::2]:1".parse().unwrap(), &[1; 100])
            .to_vec();
    // Options for each hop, and then for the destination.
    new.splice(54..54, [60, 0, 1, 4, 0, 0, 0, 0, 17, 0, 1, 4, 0, 0, 0, 0]);
    (new[19], new[20]) = (new[19] + 16, 0);
    let pieces = cut(&new, 120);
    assert!(pieces.iter().all(|piece| [piece[20], piece[54], piece[62]] == [0, 44, 60]));
    assert_eq!(feed(&mut reassembling(), &pieces), [new]);
}

#[test]
fn fragmenting_is_refused_whole_with_the_cause() {
    let forbidding =
        Frame::udp("10.0.0.1:1".parse().unwrap(), "10.0.0.2:1".parse().unwrap(), &[0; 999])
            .to_vec();
    let long = datagram(false, 1, 60_000);
    for (frame, mtu, buffers, cause) in [
        (&forbidding, 576, 256, FragmentError::Forbidden),
        (&cut(&datagram(true, 1, 3000), 1500)[0], 1280, 256, FragmentError::Forbidden),
        (&long, 27, 256, FragmentError::NoRoom),
        (&long, 68, 256, FragmentError::NoRoom),
        (&long, 576, 64, FragmentError::NoBuffer),
        (&Frame::ethernet(0x88b5, &[0; 999]).to_vec(), 576, 256, FragmentError::Malformed),
    ] {
        assert_eq!(try_cut(frame, mtu, 1, buffers), Err(cause));
    }
}

#[test]
fn fragments_come_together_in_any_order_and_apart_from_those_of_another_port() {
    let mut bench = reassembling();
    for (is_ipv6, len, mtu) in
        [(false, 8000, 1500), (true, 8001, 1280), (false, 65_000, 576), (true, 30_000, 9000)]
    {
        let whole = datagram(is_ipv6, 1, len);
        let pieces = cut(&whole, mtu);
        let shuffled = pieces.iter().skip(1).step_by(2).chain(pieces.iter().step_by(2).rev());
        assert_eq!(feed(&mut bench, &pieces), std::slice::from_ref(&whole));
        assert_eq!(feed(&mut bench, pieces.iter().rev()), std::slice::from_ref(&whole));
        assert_eq!(feed(&mut bench, shuffled), [whole]);
    }
    let pieces = cut(&datagram(false, 2, 2000), 1500);
    assert_eq!(feed(bench.feed(1, pieces[0].clone()), &pieces[1..]).len() + bench.sent(0).len(), 0);
    let stats = bench.advance(Duration::from_secs(15)).snapshot();
    assert_eq!(stats.dropped("fragment_timeout"), 2);
    assert_balanced(&stats);
}

#[test]
fn an_overlap_loses_the_datagram_and_a_duplicate_only_itself() {
    for is_ipv6 in [false, true] {
        let (mut bench, whole) = (reassembling(), datagram(is_ipv6, 1, 4000));
        let (wide, narrow) = (cut(&whole, 1500), cut(&whole, 1300));
        assert_eq!(feed(&mut bench, [&wide[0], &wide[0], &wide[2], &wide[1]]), [whole]);
        assert_eq!(feed(&mut bench, [&wide[2], &wide[0], &narrow[1]]).len(), 0);
        let (shorter, many) =
            (cut(&datagram(is_ipv6, 1, 2000), 1500), cut(&datagram(is_ipv6, 1, 30_000), 180));
        assert_eq!(
            feed(&mut bench, [&wide[2], &shorter[1]]).len() + feed(&mut bench, &many[..129]).len(),
            0
        );
        let stats = bench.snapshot();
        assert_eq!(
            ["fragment_duplicate", "fragment_overlap", "bad_fragment"]
                .map(|why| stats.dropped(why)),
            [1, 3, 2 + 129]
        );
    }
}

#[test]
fn a_mark_of_congestion_on_any_fragment_stays() {
    let with_ecn = |frame: &[u8], ecn| {
        let mut headers = Headers::parse(frame.to_vec()).unwrap();
        headers.ipv4_mut().unwrap().tos = ecn;
        let (mut frame, network) = (headers.bytes().to_vec(), headers.layout().network.unwrap());
        pollmode::checksum::fill_ip(&mut frame, &network);
        frame
    };
    let whole = with_ecn(&datagram(false, 1, 2000), 2);
    let pieces = cut(&whole, 1500);
    assert_eq!(
        feed(&mut reassembling(), [&pieces[0], &with_ecn(&pieces[1], 3)]),
        [with_ecn(&whole, 3)]
    );
}

#[test]
fn under_a_flood_of_first_fragments_it_holds_its_limit_and_other_datagrams_pass() {
    let (mut bench, first) = (reassembling(), cut(&datagram(true, 0, 100), 104).remove(0));
    let whole = datagram(false, 1, 8000);
    for round in 0..10 {
        for piece in cut(&whole, 1500) {
            for nth in 0..100_u32 {
                let mut attack = first.clone();
                attack[62..66].copy_from_slice(
                    &(round << 24 | u32::from(piece[25]) << 8 | nth).to_be_bytes(),
                );
                bench.feed(0, attack);
            }
            bench.feed(0, piece);
        }
        assert_eq!(bench.run().sent(1), std::slice::from_ref(&whole));
    }
    let stats = bench.advance(Duration::from_secs(15)).snapshot();
    let [evicted, held] = ["fragment_evicted", "fragment_timeout"].map(|why| stats.dropped(why));
    assert!(evicted + held == 6000 && (1000..=1024).contains(&held), "{evicted} {held}");
    assert_eq!(stats.ports[0].rx.dropped, 0);
}

#[test]
fn a_later_fragment_gets_the_ports_of_its_first_for_a_while() {
    for is_ipv6 in [false, true] {
        let (mut ports, whole) = (FragmentPorts::new(), datagram(is_ipv6, 1, 4000));
        let (pieces, flow) = (cut(&whole, 1500), Headers::parse(&whole).unwrap().five_tuple());
        let mut ask = |frame: &[u8], input, seconds| {
            ports.five_tuple(&Headers::parse(frame).unwrap(), input, Duration::from_secs(seconds))
        };
        assert_eq!(
            [&pieces[1], &whole, &pieces[0], &pieces[2]].map(|it| ask(it, 0, 0)),
            [None, flow, flow, flow]
        );
        assert_eq!([ask(&pieces[1], 1, 0), ask(&pieces[1], 0, 2)], [None, None]);
        (2..10_000).for_each(|input| _ = ask(&pieces[0], input, 3));
        assert_eq!([&pieces[0], &pieces[1]].map(|it| ask(it, 0, 3)), [flow; 2]);
    }
}

#[test]
fn fragments_of_two_vlans_stay_apart_whether_tags_are_stacked_or_stripped() {
    let pieces = cut(&datagram(false, 1, 2000), 1500);
    for (strips, service_tag) in [(true, &[][..]), (false, &[0x88, 0xa8, 0, 1])] {
        let mut app = connected(["net_null0", "net_null1"]);
        app.port_config(0).strip_vlan = strips;
        let reassembler = Reassembler::new(&mut app);
        app.stage_with(move |_| reassembler.clone(), Reassembler::reassemble);
        let mut bench = Bench::new(app).unwrap();
        let on = |vlan, piece: &[u8]| {
            [&piece[..12], service_tag, &[0x81, 0, 0, vlan], &piece[16..]].concat()
        };
        assert_eq!(feed(&mut bench, &[on(5, &pieces[0]), on(6, &pieces[1])]).len(), 0);
        assert_eq!(feed(&mut bench, &[on(5, &pieces[1])]).len(), 1);
    }
}
