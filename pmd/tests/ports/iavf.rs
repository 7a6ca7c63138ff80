//! `net_iavf` on the model of a virtual function: its offloads, its physical function's limits, and faults.

use pollmode::header::MacAddr;
use pollmode::{Burst, DropReason, MacFilter, PortConfig, Rss, RssConfig, RssFields, Steering};
use pollmode_testbed::conformance::{self, Rig, Wire};
use pollmode_testbed::frames::{self, addressed, noise, numbered, sequence, tagged};
use pollmode_testbed::softvf::{self, cabled, command, device};
use pollmode_testbed::test_port::TestPort;
use pollmode_testbed::{eventually, extra, require};

use crate::assert_says;
use crate::cards::{self, checked_payload, segment};

/// Linux, at the other end of function 0's cable.
const FAR_END: &str = "net_af_packet1,iface=b";

fn wire(change: impl FnOnce(&mut PortConfig)) -> Wire {
    Wire::new(&Rig::new(&device(1), &device(0)), change)
}

fn all_fields() -> Rss {
    Rss::Toeplitz(RssConfig::new(RssFields::all()))
}

fn expect_healing(wire: &mut Wire, faults: u64) {
    eventually("it has restarted", || {
        wire.poll_all(32);
        [&wire.sender, &wire.receiver].map(|port| extra(port, "device_faults")).iter().sum::<u64>()
            == faults
    });
    wire.adopt_settings();
    assert!(wire.carry(&sequence(100, 60)) == sequence(100, 60));
}

#[test]
fn offloads_give_what_linux_expects() {
    require!(cabled("i40e"));
    cards::offloads_give_what_linux_expects(&device(0), FAR_END);
    cards::tags_are_stripped_and_a_bad_checksum_is_seen(&device(0), FAR_END);
}

#[test]
fn no_packet_breaks_the_cards_limits_on_parts_and_segments() {
    require!(cabled(""));
    let mut wire = Wire::new(&Rig::new(&device(0), FAR_END), |port| port.mtu = Some(9000));
    let payload = noise(1, 20_000);
    let chain = |wire: &mut Wire, frame: &[u8], part_len: usize| {
        let pool = wire.sender.pool();
        let parts =
            frame.chunks(part_len).map(|part| wire.caches.of(&pool).alloc_copy(part).unwrap());
        let mut burst = Burst::new(1);
        let whole = parts.reduce(|mut whole, part| whole.chain(part).map(|()| whole).unwrap());
        burst.push(whole.unwrap()).unwrap();
        burst
    };
    for part_len in [100, 600, 1125, 1126, 2000] {
        let frame = numbered(1, 9001);
        let burst = chain(&mut wire, &frame, part_len);
        assert!(wire.pass(burst, 32, 1) == [frame], "parts of {part_len}");
        for size in [50, 256, 1460, 3001, 8960] {
            let mut burst =
                chain(&mut wire, &segment(["192.0.2.1:1", "192.0.2.2:2"], &payload), part_len);
            burst[0].set_segment_size(size);
            let pieces = wire.pass(burst, 32, payload.len().div_ceil(size.into()));
            let payloads = pieces.iter().map(|piece| checked_payload(piece));
            assert!(payloads.eq(payload.chunks(size.into())), "parts of {part_len}, cut at {size}");
        }
    }
    assert_eq!(wire.sender.stats().tx.total_dropped(), 0);
}

#[test]
fn a_frame_that_is_too_long_is_counted() {
    require!(cabled(""));
    let (mut near, mut far) = (TestPort::new(&device(0)), TestPort::new(FAR_END));
    near.until_link(true);
    far.send(0, &[numbered(0, 1519), numbered(1, 9700), numbered(2, 1518)]);
    assert!(near.receive(1) == [numbered(2, 1518)]);
    assert_eq!(near.port.stats().rx.dropped(DropReason::Oversize), 2);
    assert_eq!(near.port.info().link_speed, Some(25_000));
    drop(near);
    let refused = TestPort::with(&device(0), |port| port.mtu = Some(9703));
    assert_says(&refused.err().unwrap().to_string(), &["MTU of 9703", "at most 9702"]);
    let refused = TestPort::with(&device(0), |port| port.rx_depth = Some(8192));
    assert_says(&refused.err().unwrap().to_string(), &["depth 8192", "at most 4096"]);
}

#[test]
fn more_queues_are_asked_for_and_given_back_and_software_makes_up_the_rest() {
    require!(cabled("i40e;spare-pairs 0 4"));
    for (queues, granted, steering) in
        [(8, 8, Steering::Device), (16, 8, Steering::Software(RssFields::all()))]
    {
        let mut near =
            TestPort::with(&device(0), |port| (port.rx_queues, port.rss) = (queues, all_fields()))
                .unwrap();
        assert_eq!((softvf::pairs(0), near.port.info().steering), (granted, steering));
        near.until_link(true);
        TestPort::new(FAR_END).send(0, &sequence(251, 60));
        let mut arrived = 0;
        eventually("all arrive", || {
            for queue in 0..queues.into() {
                for packet in near.poll_queue(queue) {
                    assert_eq!(frames::queue_of(packet.data(), queues.into()), queue);
                    arrived += 1;
                }
            }
            arrived == 251
        });
        near.finish();
        assert_eq!(softvf::pairs(0), 4);
    }
}

#[test]
fn software_hashes_what_the_card_cannot() {
    require!(cabled(""));
    let by_address = Rss::Toeplitz(RssConfig::new(RssFields::IP));
    for (rss, steering, hashed_len) in
        [(Rss::Any, Steering::Device, 12), (by_address, Steering::Software(RssFields::IP), 8)]
    {
        let mut wire = wire(|port| (port.rx_queues, port.rss, port.hash_packets) = (2, rss, true));
        assert_eq!(wire.receiver.info().steering, steering);
        let (mut burst, mut arrived) = (wire.burst(&sequence(50, 60)), Vec::new());
        eventually("all arrive", || {
            wire.send(&mut burst);
            (0..2).for_each(|queue| arrived.extend(wire.poll(queue, 32)));
            arrived.len() == 50
        });
        assert!(
            arrived
                .iter()
                .all(|it| it.hash() == Some(frames::toeplitz(&it.data()[26..][..hashed_len])))
        );
    }
}

#[test]
fn an_untrusted_function_gets_all_its_vlans_with_their_tags_and_is_told_what_it_cannot_have() {
    require!(cabled("i40e;trust 0 0;address 0 02:bb:00:00:00:02"));
    let (mut near, mut far) = (TestPort::new(&device(0)), TestPort::new(FAR_END));
    near.until_link(true);
    assert_eq!(near.port.info().mac.0, frames::DESTINATION);
    let in_vlan = |vlan: u16| tagged(&numbered(vlan.into(), 60), 0x8100, vlan);
    for vlans in [1..20, 1..8, 5..12] {
        let mut filter = MacFilter::default();
        filter.vlans.extend(vlans.clone());
        near.port.set_filter(filter).unwrap();
        let wanted: Vec<_> = vlans.map(in_vlan).collect();
        far.send(0, &[&[in_vlan(99)], &wanted[..]].concat());
        assert!(near.receive(wanted.len()) == wanted);
        // After the first, the card filters, which counts nothing.
        assert_eq!(near.port.stats().rx.dropped(DropReason::Filtered), 1);
    }
    // Each set fits its 18 addresses, and the two together do not.
    for set in 0..2 {
        let mut filter = MacFilter::default();
        filter.macs.extend((0..12).map(|nth| MacAddr([1, 0, 0x5e, 0, set, nth])));
        near.port.set_filter(filter).unwrap();
    }
    near.port.set_filter(MacFilter::default()).unwrap();
    let (mut filter, other) = (MacFilter::default(), [2, 0, 0, 0, 0, 9]);
    filter.macs.insert(MacAddr(other));
    assert_says(
        &near.port.set_filter(filter).unwrap_err().to_string(),
        &["02:00:00:00:00:09", "trust on"],
    );
    far.send(0, &[addressed(&numbered(0, 60), other), numbered(1, 60)]);
    assert!(near.receive(1) == [numbered(1, 60)]);
}

#[test]
fn a_port_vlan_is_out_of_sight() {
    require!(cabled("port-vlan 0 9"));
    let mut near = TestPort::with(&device(0), |port| port.strip_vlan = true).unwrap();
    let (mut far, frame) = (TestPort::new(FAR_END), numbered(1, 100));
    near.until_link(true);
    far.send(0, &[frame.clone(), tagged(&frame, 0x8100, 9)]);
    assert!(near.receive(1) == [frame.clone()]);
    drop(near);
    let mut wire = Wire::new(&Rig::new(&device(0), FAR_END), |_| ());
    let arrived =
        cards::send_asking(&mut wire, frame.clone(), 1, |packet| packet.set_vlan_to_insert(5));
    assert!(arrived == [tagged(&tagged(&frame, 0x8100, 5), 0x8100, 9)]);
}

#[test]
fn a_reset_of_any_length_heals_with_the_same_settings_and_address() {
    require!(cabled("i40e"));
    let (mut wire, mut filter) = (wire(|_| ()), MacFilter::default());
    filter.mac = Some(MacAddr(frames::DESTINATION));
    wire.receiver.set_filter(filter).unwrap();
    for (faults, reset) in
        (1..).zip(["reset 0 0", "reset-unannounced 0 50", "reset 1 50", "reset 0 5000"])
    {
        command(reset);
        expect_healing(&mut wire, faults);
    }
    let pools = wire.runtime.pools();
    drop(wire);
    assert!(pools.iter().all(|pool| pool.available() == pool.config().buffers as usize));
}

#[test]
fn a_descriptor_that_makes_no_sense_is_counted_and_heals() {
    require!(cabled(""));
    let mut wire = wire(|_| ());
    command("spoil 0 1");
    let mut burst = wire.burst(&sequence(20, 60));
    assert_eq!(wire.send(&mut burst), 20);
    assert!(wire.settle(20).is_empty());
    expect_healing(&mut wire, 1);
}

#[test]
fn a_hung_transmit_queue_is_counted_and_heals() {
    require!(cabled(""));
    let mut wire = wire(|_| ());
    command("hang 1 1");
    let mut burst = wire.burst(&sequence(20, 60));
    assert_eq!(wire.send(&mut burst), 20);
    expect_healing(&mut wire, 1);
    assert_eq!(wire.sender.stats().tx.dropped(DropReason::Unconfirmed), 20);
}

#[test]
fn a_silent_physical_function_stops_no_traffic_and_is_named_at_a_start() {
    require!(cabled(""));
    let mut wire = wire(|_| ());
    command("silent 0 1");
    assert!(wire.carry(&sequence(100, 60)) == sequence(100, 60));
    assert_eq!(wire.receiver.stats().rx.packets, 100);
    wire.receiver.stop();
    assert_says(
        &wire.receiver.start().unwrap_err().to_string(),
        &["does not answer", "ip link set PF up"],
    );
    command("silent 0 0");
    eventually("it starts", || wire.receiver.start().is_ok());
    expect_healing(&mut wire, 0);
}

#[test]
fn a_message_that_the_physical_function_loses_costs_only_itself() {
    require!(cabled(""));
    let mut wire = wire(|port| port.rx_depth = Some(64));
    command("lose 0 1");
    wire.receiver.stats();
    let mut burst = wire.burst(&sequence(200, 60));
    assert_eq!(wire.send(&mut burst), 200);
    // Only the physical function knows what was missed.
    assert!(wire.settle(200).len() < 200);
    wire.receiver.set_filter(MacFilter::default()).unwrap();
    assert_eq!(extra(&wire.receiver, "device_faults"), 0);
}

#[test]
fn a_function_that_the_kernel_cannot_reset_is_reset_by_its_physical_function_or_stays_off() {
    require!(cabled("i40e;no-flr 0 1"));
    let mut wire = wire(|_| ());
    wire.receiver.stop();
    wire.receiver.start().unwrap();
    expect_healing(&mut wire, 0);
    // Its queues stay enabled, and the model would complain of their DMA.
    command("silent 0 1");
    wire.receiver.stop();
    command("silent 0 0");
    assert_says(&wire.receiver.start().unwrap_err().to_string(), &["cannot reset"]);
    let mut burst = wire.burst(&sequence(20, 60));
    assert_eq!(wire.send(&mut burst), 20);
    eventually("they have left", || !wire.tx.reap(&mut wire.caches));
}

#[test]
fn an_older_physical_function_hashes_every_kind_of_packet() {
    require!(cabled("old 0 1"));
    let rig = Rig::new(&device(1), &device(0));
    conformance::rss_puts_each_flow_where_its_hash_says(&rig);
    conformance::offloads_are_honoured(&rig);
    let ipv4 =
        Rss::Toeplitz(RssConfig::new(RssFields::IPV4 | RssFields::IPV4_TCP | RssFields::IPV4_UDP));
    let refused = TestPort::with(&device(0), |port| (port.rx_queues, port.rss) = (2, ipv4));
    assert_says(&refused.err().unwrap().to_string(), &["only one version of IP"]);
}

#[test]
fn a_function_that_goes_or_is_wanted_back_fails_its_port() {
    require!(cabled(""));
    for (nth, fault, cause) in [(0, "remove", "has gone"), (1, "unbind", "unbound from vfio-pci")] {
        let mut near = TestPort::new(&device(nth));
        command(&format!("{fault} {nth}"));
        eventually("the port fails", || {
            near.offer(0, &numbered(0, 60));
            near.poll();
            near.port.info().failure.is_some()
        });
        assert_says(&near.port.info().failure.unwrap().to_string(), &[cause, "start again"]);
        assert_eq!(near.port.stats().rx.packets, 0);
        near.finish();
    }
}

#[test]
fn what_keeps_vfio_from_working_is_named_with_its_remedy() {
    require!(cabled(""));
    for (obstacle, says) in [
        ("unviable", ["IOMMU group", "bind all in"]),
        ("low-memlock", ["cannot lock", "ulimit -l"]),
    ] {
        command(&format!("{obstacle} 1"));
        assert_says(&TestPort::error_of(&device(0)), &says);
        command(&format!("{obstacle} 0"));
    }
    let folder = "/sys/bus/pci/devices/0000:18:01.0";
    std::fs::write(format!("{folder}/device"), "0x10ed").unwrap();
    assert_says(
        &TestPort::error_of(&device(0)),
        &["is not a virtual function", "pollmode devices"],
    );
    assert_says(&TestPort::error_of("0000:18:01.0"), &["no driver", "net_af_xdp"]);
    TestPort::new(&device(1)).finish();
}
