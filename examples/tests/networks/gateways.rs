//! The router, the NAT and the VXLAN endpoint between Linux hosts, with a narrow link on the way.

use std::io::{BufRead, BufReader, Write};
use std::net::{Ipv4Addr, TcpStream, UdpSocket};
use std::process::Command;

use pollmode::header::{Frame, MacAddr};
use pollmode_testbed::frames::noise;
use pollmode_testbed::host::{Requirement, program, run};
use pollmode_testbed::network::{Neighbour, isolate};
use pollmode_testbed::test_port::TestPort;
use pollmode_testbed::{TIMEOUT, eventually, require, uninterrupted};

use crate::{A, B, Example, pings};

fn set_up(host: &Neighbour, commands: &str) {
    host.inside(|| commands.split(';').for_each(|command| drop(run(command.trim()))));
}

/// A client behind `a`, and behind `b` a Linux router with a server behind that. The MTU is 1500, then 1440, then 1380.
/// A tunnel's stays above 1280, since some kernels learn no smaller one, even for IPv4.
fn three_hosts() -> Requirement<[Neighbour; 3]> {
    program("ping").and(program("traceroute")).and(isolate())?;
    let [client, router, server] = [(); 3].map(|()| Neighbour::empty());
    for host in [&client, &router, &server] {
        set_up(
            host,
            "sysctl net.ipv6.conf.default.disable_ipv6=0 net.ipv6.conf.default.accept_dad=0",
        );
        set_up(host, "sysctl net.ipv4.icmp_ratelimit=0 net.ipv6.icmp.ratelimit=0");
    }
    client.add_link("a", "eth0");
    router.add_link("b", "eth0");
    router.inside(|| server.add_link("eth1", "eth0"));
    run("ip link set dev b mtu 1440");
    set_up(
        &client,
        "ip address add 10.0.0.2/24 dev eth0; ip route add default via 10.0.0.1;
        ip address add fd00::2/64 dev eth0; ip route add default via fd00::1",
    );
    set_up(
        &router,
        "sysctl net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1; ip link set eth0 mtu 1440; ip link set eth1 mtu 1380;
        ip address add 192.0.2.1/24 dev eth0; ip address add 203.0.113.1/24 dev eth1;
        ip address add 2001:db8::1/64 dev eth0; ip address add 3fff::1/64 dev eth1",
    );
    // The server's own end is wide, so its MSS says nothing of the path.
    set_up(
        &server,
        "ip address add 203.0.113.7/24 dev eth0; ip route add default via 203.0.113.1 mtu 1380 advmss 1440;
        ip address add 3fff::7/64 dev eth0; ip route add default via 3fff::1 mtu 1380 advmss 1440",
    );
    Ok([client, router, server])
}

fn hops(from: &Neighbour, options: &str, to: &str) -> Vec<String> {
    let output = from.inside(|| run(&format!("traceroute -n -q1 -N1 -m5 -w30 {options} {to}")));
    output.lines().skip(1).map(|line| line.split_whitespace().nth(1).unwrap().to_owned()).collect()
}

/// Sends long pings that may not be fragmented, until the client has learnt each of `mtus` in turn.
fn discovers(client: &Neighbour, server: &str, mtus: &[u16]) {
    let (mut last, headers) = (1500, if server.contains(':') { 48 } else { 28 });
    let ping = |mtu: u16| {
        let options = ["-c1", "-W1", "-Mdo", "-s", &(mtu - headers).to_string(), server];
        client.inside(|| Command::new("ping").args(options).output().unwrap().status.success())
    };
    for &mtu in mtus {
        eventually("the MTU is learnt", || {
            !ping(last)
                && client
                    .inside(|| run(&format!("ip route get {server}")))
                    .contains(&format!("mtu {mtu}"))
        });
        last = mtu;
    }
    eventually("a ping of that size passes", || ping(last));
}

fn forget_mtus(host: &Neighbour) {
    set_up(host, "ip route flush cache; ip -6 route flush cache");
}

/// Has a datagram of 8,000 bytes go there and back, and returns the address that the server saw.
fn echoes_datagram(client: &Neighbour, server: &Neighbour, [from, to]: [&str; 2]) -> String {
    let [near, far] = [(client, from), (server, to)]
        .map(|(host, own)| host.inside(|| UdpSocket::bind((own, 0)).unwrap()));
    [&near, &far]
        .into_iter()
        .for_each(|socket| socket.set_read_timeout(Some(TIMEOUT / 100)).unwrap());
    let (sent, mut room, mut seen) = (noise(1, 8000), [0; 9000], String::new());
    // IPv6 loses one for each narrower link that it has yet to learn of.
    eventually("a datagram comes back", || {
        near.send_to(&sent, far.local_addr().unwrap()).unwrap();
        let Ok((len, source)) = uninterrupted(|| far.recv_from(&mut room)) else { return false };
        far.send_to(&room[..len], source).unwrap();
        seen = source.ip().to_string();
        uninterrupted(|| near.recv(&mut room)).is_ok_and(|len| room[..len] == sent)
    });
    seen
}

#[test]
fn the_router_carries_both_ips_over_narrow_links() {
    let [client, router, server] = require!(three_hosts());
    set_up(&router, "ip route add default via 192.0.2.2; ip route add default via 2001:db8::2");
    let file = tempfile::NamedTempFile::new().unwrap();
    let routes = format!(
        "\u{feff}port {A} 10.0.0.1/24 fd00::1/64\r\nport {B} 192.0.2.2/24 2001:db8::2/64\r\n\
         route 203.0.113.0/24 192.0.2.1\r\nroute 3fff::/64 2001:db8::1\r\n"
    );
    std::fs::write(&file, routes).unwrap();
    let _example = start!("router", file.path(), "2");
    for (own, path @ [first, _, last]) in [
        ("10.0.0.2", ["10.0.0.1", "192.0.2.1", "203.0.113.7"]),
        ("fd00::2", ["fd00::1", "2001:db8::1", "3fff::7"]),
    ] {
        eventually("ping crosses", || pings(&client, first) && pings(&client, last));
        assert_eq!([hops(&client, "", last), hops(&client, "-I", last)], [path; 2]);
        assert_eq!(hops(&client, "", first), [first]);
        assert!(
            client.inside(|| run(&format!("ping -c1 -W30 -s4000 {first}"))).contains("4008 bytes")
        );
        assert_eq!(echoes_datagram(&client, &server, [own, last]), own);
        forget_mtus(&client);
        discovers(&client, last, &[1440, 1380]);
        forget_mtus(&client);
        client.copy_to(&server, last, 100_000_000);
    }
}

#[test]
fn the_nat_carries_a_client_over_narrow_links_and_lists_its_sessions() {
    let [client, _router, server] = require!(three_hosts());
    let mut example = start!("nat", A, "10.0.0.1/24", B, "192.0.2.2/24", "192.0.2.1", "workers=2");
    let path @ [first, _, last] = ["10.0.0.1", "192.0.2.1", "203.0.113.7"];
    eventually("ping crosses", || pings(&client, first) && pings(&client, last));
    assert_eq!(["", "-I", "-T"].map(|options| hops(&client, options, last)), [path; 3]);
    assert_eq!(echoes_datagram(&client, &server, ["10.0.0.2", last]), "192.0.2.2");
    assert!(client.inside(|| run(&format!("ping -c1 -W30 -s8000 {last}"))).contains("8008 bytes"));
    discovers(&client, last, &[1440, 1380]);
    forget_mtus(&client);
    client.copy_to(&server, last, 100_000_000);

    // The client reaches itself by its public port.
    let [socket, other] =
        [(); 2].map(|()| client.inside(|| UdpSocket::bind("10.0.0.2:0").unwrap()));
    socket.set_read_timeout(Some(TIMEOUT)).unwrap();
    let mut lines = BufReader::new(example.0.stdout.take().unwrap()).lines().map(Result::unwrap);
    let (start, mut public) = (format!("udp {} is ", socket.local_addr().unwrap()), None);
    eventually("its session is listed", || {
        socket.send_to(b"", "203.0.113.7:9").unwrap();
        writeln!(example.0.stdin.as_ref().unwrap()).unwrap();
        let listed: Vec<_> =
            lines.by_ref().take_while(|line| !line.ends_with("sessions")).collect();
        public = listed.iter().find_map(|line| line.strip_prefix(&start).map(str::to_owned));
        public.is_some()
    });
    other.send_to(b"!", public.unwrap()).unwrap();
    assert_eq!(
        uninterrupted(|| socket.recv_from(&mut [0])).unwrap().1.ip().to_string(),
        "192.0.2.2"
    );
}

#[test]
fn under_floods_the_nat_takes_no_more_memory_and_a_connection_goes_on() {
    let [client, _router, server] = require!(three_hosts());
    let example = start!(
        "nat",
        A,
        "10.0.0.1/8",
        B,
        "192.0.2.2/24",
        "192.0.2.1",
        "workers=2",
        "sessions=1000"
    );
    eventually("ping crosses", || pings(&client, "203.0.113.7"));
    let listener = server.inside(|| std::net::TcpListener::bind("203.0.113.7:0").unwrap());
    let mut sender = client.inside(|| TcpStream::connect(listener.local_addr().unwrap()).unwrap());
    let mut receiver = listener.accept().unwrap().0;
    receiver.set_read_timeout(Some(TIMEOUT)).unwrap();

    let nat: MacAddr =
        run("ip -brief link show dev a").split_whitespace().nth(2).unwrap().parse().unwrap();
    let mut attacker = client.inside(|| TestPort::new("net_af_packet,iface=eth0"));
    let mut flood = |numbers: std::ops::Range<u32>| {
        for nth in numbers {
            let source = (Ipv4Addr::from(0x0a01_0000 + nth), 5000).into();
            let mut frame = Frame::udp(source, ([203, 0, 113, 7], 9).into(), &[0; 8])
                .between(Frame::SOURCE, nat)
                .to_vec();
            if nth % 4 < 2 {
                // "More fragments" in the place of "don't fragment", and an id that keeps the checksum.
                (frame[18], frame[20]) = (0x20, 0x20);
            }
            eventually("it is sent", || attacker.offer(0, &frame));
            if nth % 200 == 0 {
                sender.write_all(&[1; 3000]).unwrap();
                std::io::Read::read_exact(&mut receiver, &mut [0; 3000]).unwrap();
            }
        }
        let status = std::fs::read_to_string(format!("/proc/{}/status", example.0.id())).unwrap();
        status
            .split_whitespace()
            .skip_while(|&word| word != "RssAnon:")
            .nth(1)
            .unwrap()
            .parse::<u32>()
            .unwrap()
    };
    let (before, after) = (flood(0..20_000), flood(20_000..200_000));
    assert!(after <= before + 256, "{before} kB, and then {after}");
    let refused = server.inside(|| std::fs::read_to_string("/proc/thread-self/net/snmp").unwrap());
    let no_ports = refused
        .lines()
        .filter(|line| line.starts_with("Udp:"))
        .nth(1)
        .unwrap()
        .split(' ')
        .nth(2)
        .unwrap();
    assert!(
        (1900..=2000).contains(&no_ports.parse::<u32>().unwrap()),
        "the table was not filled: {no_ports}"
    );
}

#[test]
fn the_vtep_talks_to_linuxs_vxlan_device_over_narrow_links() {
    for (own, remote, via, port, inner_mtu) in [
        ("192.0.2.2/24", "203.0.113.7", "192.0.2.1", 4789, 1330),
        ("192.0.2.2/24", "203.0.113.7", "192.0.2.1", 8472, 1330),
        ("2001:db8::2/64", "3fff::7", "2001:db8::1", 4789, 1310),
    ] {
        let [client, _router, server] = require!(three_hosts());
        let (local, _) = own.split_once('/').unwrap();
        set_up(
            &server,
            &format!(
                "ip link add vx type vxlan id 42 local {remote} remote {local} dstport {port};
                ip link set vx mtu {inner_mtu} up; ip address add 10.0.0.7/24 dev vx"
            ),
        );
        let _example =
            start!("vtep", A, B, own, "42", remote, format!("via={via}"), format!("port={port}"));
        eventually("ping crosses both ways", || {
            pings(&client, "10.0.0.7") && pings(&server, "10.0.0.2")
        });
        discovers(&client, "10.0.0.7", &[inner_mtu + 60, inner_mtu]);
        forget_mtus(&client);
        assert_eq!(echoes_datagram(&client, &server, ["10.0.0.2", "10.0.0.7"]), "10.0.0.2");
        client.copy_to(&server, "10.0.0.7", 10 << 20);
        server.copy_to(&client, "10.0.0.2", 10 << 20);
    }
}
