//! `net_igb` and `net_vmxnet3` on QEMU's cards, with Linux's driver at the far end.

use std::net::SocketAddr;
use std::time::Duration;

use etherparse::{NetSlice, SlicedPacket, TransportSlice};
use pollmode::header::{Frame, MacAddr};
use pollmode::{Flags, Mbuf, Rss, RssConfig, RssFields, Steering};
use pollmode_testbed::conformance::{Ability, Rig, Wire};
use pollmode_testbed::frames::{addressed, mixed, noise, numbered, sequence, tagged};
use pollmode_testbed::guest::{self, CARDS, FAR_END};
use pollmode_testbed::host::run;
use pollmode_testbed::test_port::TestPort;
use pollmode_testbed::{eventually, extra, frames, require};

use crate::assert_says;

pub fn segment(ends: [&str; 2], payload: &[u8]) -> Vec<u8> {
    let [source, destination] = ends.map(|end| end.parse::<SocketAddr>().unwrap());
    Frame::tcp(source, destination, 0x10, payload).to_vec()
}

/// The payload of a TCP frame whose checksums are right.
pub fn checked_payload(frame: &[u8]) -> Vec<u8> {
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
pub fn send_asking(
    wire: &mut Wire,
    frame: Vec<u8>,
    count: usize,
    ask: impl FnOnce(&mut Mbuf),
) -> Vec<Vec<u8>> {
    let mut burst = wire.burst(&[frame]);
    ask(&mut burst[0]);
    wire.pass(burst, 32, count)
}

pub fn offloads_give_what_linux_expects(ours: &str, far_end: &str) {
    let mut wire = Wire::new(&Rig::new(ours, far_end), |_| ());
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

pub fn tags_are_stripped_and_a_bad_checksum_is_seen(ours: &str, far_end: &str) {
    let mut wire = Wire::new(&Rig::new(far_end, ours).without(Ability::Promiscuity), |port| {
        port.filter.vlans.extend([0, 5]);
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
        let to_near = mixed(300, 9014).into_iter().map(|it| addressed(&it, near.port.info().mac.0));
        let to_near: Vec<_> = to_near.collect();
        far.expect_to_reach(&mut near, &to_near, 10);
        guest::set_link("card0", false);
        near.until_link(false);
        assert!(!near.offer(0, &numbered(0, 60)));
        guest::set_link("card0", true);
    }
    assert_says(&TestPort::error_of(ours), &["is in use"]);
}

fn meets_linux(ours: &str) {
    offloads_give_what_linux_expects(ours, FAR_END);
    tags_are_stripped_and_a_bad_checksum_is_seen(ours, FAR_END);
    frames_cross_both_ways_and_through_a_flap(ours);
    let too_long = TestPort::with(ours, |port| port.mtu = Some(9500));
    assert_says(&too_long.err().unwrap().to_string(), &["cannot carry an MTU of 9500"]);
}

/// The kernel waits until the port has let go.
fn unbinding_fails_the_port(ours: &str) {
    let (near, address) = (TestPort::new(ours), ours.split_once("dev=").unwrap().1);
    std::thread::scope(|scope| {
        scope.spawn(|| std::fs::write("/sys/bus/pci/drivers/vfio-pci/unbind", address).unwrap());
        eventually("the port fails", || near.port.info().failure.is_some());
        assert_says(&near.port.info().failure.unwrap().to_string(), &[address, "unbound"]);
        drop(near);
    });
    assert_says(&TestPort::error_of(ours), &["not to vfio-pci"]);
}

#[test]
fn vmxnet3_meets_linux_and_takes_several_queues() {
    let ours = require!(guest::with_linux_at_far_end("vmxnet3"));
    meets_linux(&ours);

    let mut far = TestPort::with(FAR_END, |port| port.mtu = Some(9000)).unwrap();
    for (argument, steering) in
        [("", Steering::Software(RssFields::IP)), (",rss=1", Steering::Device)]
    {
        let mut near = TestPort::with(&format!("{ours}{argument}"), |port| {
            (port.rx_queues, port.mtu) = (4, Some(9000));
        })
        .unwrap();
        assert_eq!(near.port.info().steering, steering);
        near.until_link(true);
        for frame in mixed(100, 9014) {
            far.expect_to_reach(&mut near, &[frame], 1);
        }
        let queues = near.port.stats().rx_queues;
        // QEMU's card takes the settings, and spreads nothing.
        assert_eq!(queues[0].packets == 100, steering == Steering::Device);
    }
    unbinding_fails_the_port(&ours);
}

#[test]
fn an_igb_virtual_function_meets_linux_and_follows_its_physical_function() {
    let ours = require!(guest::with_linux_at_far_end("igbvf"));
    meets_linux(&ours);

    run("ip link set dev card0 vf 0 mac 02:bb:00:00:00:02");
    let (mut near, mut far) = (TestPort::new(&ours), TestPort::new(FAR_END));
    assert_eq!(near.port.info().mac.0, frames::DESTINATION);
    run("ip link set dev card0 down");
    eventually("it notices", || extra(&near.port, "device_faults") > 0);
    assert!(!near.port.info().link_up);
    run("ip link set dev card0 up");
    eventually("frames cross again", || {
        near.offer(0, &addressed(&numbered(1, 60), [0xff; 6]));
        far.offer(0, &numbered(1, 60));
        std::thread::sleep(Duration::from_millis(100));
        [near.poll(), far.poll()].iter().all(|arrived| !arrived.is_empty())
    });
    drop(near);

    // The host's tag is removed out of our sight, even if it is set under a running port.
    let mut near = TestPort::new(&ours);
    near.until_link(true);
    run("ip link set dev card0 vf 0 vlan 9");
    far.send(0, &[tagged(&numbered(2, 100), 0x8100, 9)]);
    assert!(near.receive(1) == [numbered(2, 100)]);
    drop(near);

    run("ip link set dev card0 vf 0 vlan 0 trust off");
    let other = TestPort::with(&ours, |port| port.filter.mac = Some(MacAddr([2, 0, 0, 0, 0, 9])));
    assert_says(&other.err().unwrap().to_string(), &["02:00:00:00:00:09", "trust on"]);
    run("ip link set dev card0 down");
    assert_says(&TestPort::error_of(&ours), &["does not answer", "ip link set PF up"]);
    run("ip link set dev card0 up");
    unbinding_fails_the_port(&ours);
}

#[test]
fn igb_meets_linux_hashes_by_itself_and_comes_back_from_a_reset() {
    let ours = require!(guest::with_linux_at_far_end("igb"));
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
    drop(near);
    unbinding_fails_the_port(&ours);
}
