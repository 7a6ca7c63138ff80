//! `net_igb` and `net_vmxnet3` on QEMU's cards, with Linux's driver at the far end.

use std::net::SocketAddr;

use etherparse::{NetSlice, SlicedPacket, TransportSlice};
use pollmode::header::Frame;
use pollmode::{Flags, Mbuf, Rss, RssConfig, RssFields, Steering};
use pollmode_testbed::conformance::{Rig, Wire};
use pollmode_testbed::frames::{mixed, noise, numbered, sequence, tagged};
use pollmode_testbed::guest::{self, CARDS};
use pollmode_testbed::test_port::TestPort;
use pollmode_testbed::{eventually, extra, frames, require};

use crate::assert_says;

const FAR_END: &str = "net_af_packet1,iface=card1";

fn segment(ends: [&str; 2], payload: &[u8]) -> Vec<u8> {
    let [source, destination] = ends.map(|end| end.parse::<SocketAddr>().unwrap());
    Frame::tcp(source, destination, 0x10, payload).to_vec()
}

/// The payload of a TCP frame whose checksums are right.
fn checked_payload(frame: &[u8]) -> Vec<u8> {
    let packet = SlicedPacket::from_ethernet(frame).unwrap();
    let Some(TransportSlice::Tcp(tcp)) = packet.transport else { panic!("it is not TCP") };
    let right = match packet.net.unwrap() {
        NetSlice::Ipv4(ip) => {
            let header = ip.header().to_header();
            assert_eq!(header.header_checksum, header.calc_header_checksum());
            tcp.calc_checksum_ipv4(header.source, header.destination)
        }
        NetSlice::Ipv6(ip) => {
            tcp.calc_checksum_ipv6(ip.header().source(), ip.header().destination())
        }
        NetSlice::Arp(_) => panic!("it is not IP"),
    };
    assert_eq!(tcp.checksum(), right.unwrap());
    tcp.payload().to_vec()
}

/// Sends `frame` with these requests, and returns the `count` frames that arrive.
fn send_asking(
    wire: &mut Wire,
    frame: Vec<u8>,
    count: usize,
    ask: impl FnOnce(&mut Mbuf),
) -> Vec<Vec<u8>> {
    let mut burst = wire.burst(&[frame]);
    ask(&mut burst[0]);
    wire.pass(burst, 32, count)
}

fn offloads_give_what_linux_expects(ours: &str) {
    let mut wire = Wire::new(&Rig::new(ours, FAR_END), |_| ());
    let (payload, mut arrived) = (noise(1, 5000), Vec::new());
    for ends in [["192.0.2.1:1", "192.0.2.2:2"], ["[2001:db8::1]:1", "[2001:db8::2]:2"]] {
        let right = segment(ends, &payload[..101]);
        let mut wrong = right.clone();
        wrong[right.len() - 101 - 4] ^= 0xff;
        let filled = send_asking(&mut wire, wrong, 1, |packet| {
            packet.insert_flags(Flags::FILL_CHECKSUMS);
            packet.set_vlan_to_insert(0x2005);
        });
        assert!(filled == [tagged(&right, 0x8100, 0x2005)]);

        let pieces = send_asking(&mut wire, segment(ends, &payload), 4, |packet| {
            packet.set_segment_size(1400);
        });
        assert!(pieces.iter().map(|piece| checked_payload(piece)).eq(payload.chunks(1400)));
        arrived.extend(filled.into_iter().chain(pieces));
    }
    wire.settle(arrived.len());
    assert_eq!(wire.sender.stats().tx.bytes, arrived.iter().map(Vec::len).sum::<usize>() as u64);
}

fn tags_are_stripped_and_a_bad_checksum_is_seen(ours: &str) {
    let mut wire = Wire::new(&Rig::new(FAR_END, ours), |port| {
        (port.strip_vlan, port.verify_checksums) = (true, true);
    });
    let (plain, mut damaged) = (numbered(1, 100), numbered(2, 100));
    damaged[99] ^= 1;
    let (mut burst, mut arrived) =
        (wire.burst(&[tagged(&plain, 0x8100, 0x2005), damaged]), Vec::new());
    eventually("both arrive", || {
        wire.send(&mut burst);
        arrived.extend(wire.poll(0, 32));
        arrived.len() == 2
    });
    assert_eq!((arrived[0].to_vec(), arrived[0].stripped_vlan()), (plain, Some(0x2005)));
    let verdicts =
        [Flags::L4_CHECKSUM_GOOD, Flags::L4_CHECKSUM_BAD].map(|l4| l4 | Flags::IP_CHECKSUM_GOOD);
    assert!(arrived.iter().map(|packet| packet.flags() & Flags::VERDICTS).eq(verdicts));
}

fn frames_cross_both_ways_and_through_a_flap(ours: &str) {
    let [mut near, mut far] =
        [ours, FAR_END].map(|device| TestPort::with(device, |port| port.mtu = Some(9000)).unwrap());
    for _ in 0..2 {
        near.until_link(true);
        far.until_link(true);
        near.expect_to_reach(&mut far, &mixed(300, 9014), 10);
        far.expect_to_reach(&mut near, &mixed(300, 9014), 10);
        guest::set_link("card0", false);
        near.until_link(false);
        assert!(!near.offer(0, &numbered(0, 60)));
        guest::set_link("card0", true);
    }
    assert_says(&TestPort::error_of(ours), &["is in use"]);
}

fn meets_linux(ours: &str) {
    offloads_give_what_linux_expects(ours);
    tags_are_stripped_and_a_bad_checksum_is_seen(ours);
    frames_cross_both_ways_and_through_a_flap(ours);
    let too_long = TestPort::with(ours, |port| port.mtu = Some(9500));
    assert_says(&too_long.err().unwrap().to_string(), &["cannot carry an MTU of 9500"]);
}

#[test]
fn vmxnet3_meets_linux() {
    require!(guest::with_linux_at_far_end("vmxnet3"));
    meets_linux(&format!("net_vmxnet3_0,dev={}", CARDS[0]));
}

#[test]
fn igb_meets_linux_hashes_by_itself_and_comes_back_from_a_reset() {
    require!(guest::with_linux_at_far_end("igb"));
    let ours = format!("net_igb0,dev={}", CARDS[0]);
    meets_linux(&ours);

    let rss = Rss::Toeplitz(RssConfig::new(RssFields::all()));
    let mut near = TestPort::with(&ours, |port| (port.rx_queues, port.rss) = (4, rss)).unwrap();
    let mut far = TestPort::new(FAR_END);
    assert_eq!(
        (near.port.info().steering, near.port.card().unwrap()),
        (Steering::Device, format!("Intel 82576 at {}", CARDS[0]))
    );
    for faults in 0..2 {
        eventually("it has restarted", || extra(&near.port, "device_faults") == faults);
        near.until_link(true);
        far.send(0, &sequence(100, 60));
        let mut arrived = 0;
        eventually("all arrive", || {
            for queue in 0..4 {
                for packet in near.poll_queue(queue) {
                    assert_eq!(packet.hash(), Some(frames::toeplitz(&packet.data()[26..38])));
                    assert_eq!(frames::queue_of(packet.data(), 4), queue);
                    arrived += 1;
                }
            }
            arrived == 100
        });
        // A reset of the function, behind the driver's back.
        std::fs::write(format!("/sys/bus/pci/devices/{}/reset", CARDS[0]), "1").unwrap();
    }
}
