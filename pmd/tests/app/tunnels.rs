//! Prepared tunnels, as tshark sees them.

use pollmode::header::{
    Frame, Headers, MacAddr, OuterHeaders, Tcp, Tunnel, TunnelKind, TunnelProtocol,
};
use pollmode::testkit::Bench;
use pollmode_testbed::frames::noise;
use pollmode_testbed::host::program;
use pollmode_testbed::require;
use pollmode_testbed::tshark::dissected;

use crate::connected;

const PROTOCOLS: [(TunnelProtocol, &str, Option<u32>); 6] = [
    (TunnelProtocol::Vxlan(7), "udp:vxlan:eth:", Some(7)),
    (TunnelProtocol::Geneve(7), "udp:geneve:eth:", Some(7)),
    (TunnelProtocol::Gretap(None), "gre:eth:", None),
    (TunnelProtocol::Gre(Some(7)), "gre:", Some(7)),
    (TunnelProtocol::GtpU(7), "udp:gtp:", Some(7)),
    (TunnelProtocol::IpInIp, "", None),
];

fn tunnel(is_ipv6: bool) -> Tunnel {
    let [near, far] =
        if is_ipv6 { ["2001:db8::1", "2001:db8::2"] } else { ["192.0.2.1", "192.0.2.2"] }
            .map(|it| it.parse().unwrap());
    Tunnel::new((Frame::SOURCE, near), (Frame::DESTINATION, far))
}

fn inner(is_ipv6: bool, is_tcp: bool, payload: &[u8]) -> Frame<'_> {
    let [from, to] =
        if is_ipv6 { ["[fd00::1]:9", "[fd00::2]:9"] } else { ["10.0.0.1:9", "10.0.0.2:9"] }
            .map(|it| it.parse().unwrap());
    if is_tcp { Frame::tcp(from, to, Tcp::ACK, payload) } else { Frame::udp(from, to, payload) }
}

/// Port 0 goes into the tunnel, to be cut at `size` if there is one, and port 1 comes out of it.
fn gateway(outer: OuterHeaders, size: Option<u16>, kind: Option<TunnelKind>) -> Bench {
    let mut app = connected(["net_null0", "net_null1"]);
    app.stage(move |burst, worker| {
        if worker.input() == 0 {
            size.into_iter()
                .for_each(|size| burst.iter_mut().for_each(|packet| packet.set_segment_size(size)));
            return worker.encapsulate(burst, &outer);
        }
        worker.filter(burst, |packet, worker| {
            let tunnel = match kind {
                Some(kind) => packet.pop_tunnel_as(kind),
                None => packet.pop_tunnel(),
            };
            tunnel
                .map(|tunnel| worker.count("ids", tunnel.id.unwrap_or(0).into()))
                .ok_or("no_tunnel")
        });
    });
    Bench::new(app).unwrap()
}

#[test]
fn each_tunnel_over_each_ip_carries_each_ip_whole_or_to_be_cut() {
    require!(program("tshark"));
    let (payload, mut frames, mut expected) = (noise(1, 3001), Vec::new(), Vec::new());
    let name = |is_ipv6| if is_ipv6 { "ipv6" } else { "ip" };
    for ((protocol, layers, id), bits) in
        PROTOCOLS.into_iter().flat_map(|each| (0..16).map(move |bits| (each, bits)))
    {
        let [is_over_ipv6, is_ipv6, is_tcp, is_cut] = [1, 2, 4, 8].map(|bit| bits & bit != 0);
        let outer = tunnel(is_over_ipv6).prepare(protocol).unwrap();
        let (overhead, frame) =
            (usize::from(outer.overhead()), inner(is_ipv6, is_tcp, &payload).to_vec());
        let mut bench = gateway(outer, is_cut.then_some(1000), None);
        let sent = bench.feed(0, frame.clone()).run().sent(1);
        sent.iter().for_each(|piece| _ = bench.feed(1, piece.clone()));
        let back = bench.run().sent(0);
        assert_eq!(
            (back.len(), sent[0].len() - back[0].len()),
            (if is_cut { 4 } else { 1 }, overhead),
            "{protocol:?}"
        );
        assert_eq!(
            back.iter().flat_map(|piece| piece.headers().payload().to_vec()).collect::<Vec<_>>(),
            payload
        );
        assert!(is_cut || back[0] == frame);
        assert_eq!(bench.snapshot().counter("ids"), u64::from(id.unwrap_or(0)) * back.len() as u64);
        let line = format!(
            "eth:{}:{layers}{}:{}",
            name(is_over_ipv6),
            name(is_ipv6),
            if is_tcp { "tcp" } else { "udp" }
        );
        expected.extend(vec![line; sent.len()]);
        frames.extend(sent.into_iter().map(Vec::from));
    }
    for (line, expected) in dissected(&frames, &[]).iter().zip(&expected) {
        assert!(line.starts_with(expected), "{line} for {expected}");
    }
}

#[test]
fn vxlan_works_on_any_port_and_is_cut_there_too() {
    let outer = tunnel(false).on_port(8472).prepare(TunnelProtocol::Vxlan(7)).unwrap();
    for (is_tcp, kind) in
        [(true, Some(TunnelKind::Vxlan)), (false, Some(TunnelKind::Vxlan)), (true, None)]
    {
        let mut bench = gateway(outer.clone(), Some(4), kind);
        let sent = bench.feed(0, inner(false, is_tcp, b"four and more")).run().sent(1);
        assert!(
            sent.iter().all(|piece| piece.headers().udp().unwrap().destination_port.get() == 8472)
        );
        sent.into_iter().for_each(|piece| _ = bench.feed(1, piece));
        let back: Vec<_> =
            bench.run().sent(0).iter().map(|piece| piece.headers().payload().to_vec()).collect();
        let expected: &[&[u8]] =
            if kind.is_some() { &[b"four", b" and", b" mor", b"e"] } else { &[] };
        assert_eq!(back, expected);
    }
}

#[test]
fn a_routed_tunnel_drops_tags_and_padding_and_refuses_what_is_not_ip() {
    let mut bench = gateway(tunnel(false).prepare(TunnelProtocol::IpInIp).unwrap(), None, None);
    let frame = inner(false, false, b"");
    let padded =
        [frame.between(MacAddr([2; 6]), MacAddr([4; 6])).vlan(5).to_vec(), vec![0; 14]].concat();
    let sent = bench.feed(0, padded).feed(0, Frame::ethernet(0x88b5, b"")).run().sent(1);
    assert_eq!(
        (sent.len(), &sent[0][34..], bench.snapshot().dropped("not_ip")),
        (1, &frame.to_vec()[14..], 1)
    );
}

#[test]
fn congestion_passes_inwards_and_critical_options_of_geneve_stop_a_packet() {
    let mut bench = gateway(tunnel(false).prepare(TunnelProtocol::Geneve(7)).unwrap(), None, None);
    for (before, after) in [(0, 0), (2, 3)] {
        let mut headers = Headers::parse(inner(true, false, b"").to_vec()).unwrap();
        headers.ipv6_mut().unwrap().version_class_label.set(6 << 28 | before << 20);
        let mut wrapped = Vec::from(bench.feed(0, headers.bytes()).run().sent(1).remove(0));
        wrapped[15] = 3;
        let back = bench.feed(1, wrapped.clone()).run().sent(0);
        assert_eq!(
            back[0].headers().ipv6().unwrap().version_class_label.get(),
            6 << 28 | after << 20
        );
        wrapped[43] = 0x40;
        assert_eq!(bench.feed(1, wrapped).run().sent(0).len(), 0);
    }
}
