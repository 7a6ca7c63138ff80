//! `net_vhost` against a front end that does what the specifications allow, however odd.

use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, MetadataExt};

use pollmode::{DropReason, Sleeper};
use pollmode_testbed::frames::{ethernet, noise, numbered, sequence};
use pollmode_testbed::test_port::TestPort;
use pollmode_testbed::{eventually, extra, host, require};

use super::Socket;
use super::mock::*;

fn linked(arguments: &str, features: u64, ring_size: u64) -> (TestPort, FrontEnd, Socket) {
    let socket = Socket::new();
    let (port, mock) = (TestPort::new(&socket.vhost(arguments)), FrontEnd::call(&socket));
    mock.connect(features, ring_size);
    (port, mock, socket)
}

#[test]
fn a_header_may_be_split_over_many_descriptors_either_way() {
    let ((mut port, mock, _socket), frame) =
        (linked("", MODERN | CSUM | INDIRECT_TABLES, 8), numbered(1, 60));
    // Each byte has a descriptor, with an empty one after it.
    let table = |flags: u16| -> Vec<u8> {
        let entry = |nth: u16| {
            descriptor(
                BUFFERS + u64::from(nth),
                nth.is_multiple_of(2).into(),
                [flags | u16::from(nth < 143), nth + 1],
            )
        };
        (0..144).flat_map(entry).collect()
    };
    let spread = |bytes: &[u8]| bytes.iter().flat_map(|&byte| [byte, 0]).collect::<Vec<_>>();
    mock.poke(BUFFERS, &spread(&plain(&frame))).poke(2 * BUFFERS, &table(0));
    mock.set(TX, 5, 2 * BUFFERS, 144 * 16, [INDIRECT, 0]).offer(TX, 8, 5);
    assert!(port.poll() == [frame]);
    assert_eq!([2, 4].map(|at| mock.half(device_area(TX) + at)), [1, 5]);

    mock.poke(2 * BUFFERS, &table(WRITE))
        .set(RX, 2, 2 * BUFFERS, 144 * 16, [INDIRECT, 0])
        .offer(RX, 8, 2);
    port.send(0, &[numbered(2, 61), numbered(3, 60)]);
    let mut expected = plain(&numbered(3, 60));
    expected[10] = 1;
    assert!(peek(&mock.memory, BUFFERS, 144) == spread(&expected));
    assert_eq!([2, 4, 8].map(|at| mock.half(device_area(RX) + at)), [1, 2, 72]);
    assert_eq!(port.port.stats().tx.dropped(DropReason::Oversize), 1);
}

#[test]
fn a_legacy_header_is_shorter_and_a_runt_costs_only_itself() {
    let ((mut port, mock, _socket), frame) = (linked("", 0, 8), numbered(1, 60));
    mock.send(0, BUFFERS, &[0; 23]).send(1, 2 * BUFFERS, &plain(&frame)[2..]);
    assert!(
        port.poll() == [frame.clone()] && port.port.stats().rx.dropped(DropReason::Malformed) == 1
    );
    mock.poke(BUFFERS, &[0xff; 70]).set(RX, 0, BUFFERS, 70, [WRITE, 0]).offer(RX, 8, 0);
    assert!(port.offer(0, &frame) && peek(&mock.memory, BUFFERS, 70) == plain(&frame)[2..]);
}

#[test]
fn a_frame_waits_for_enough_mergeable_buffers_unless_the_whole_ring_has_too_few() {
    let ((mut port, mock, _socket), frame) = (linked("", MODERN | MERGEABLE, 8), numbered(1, 250));
    let offer = |slot: u16| {
        _ = mock
            .set(RX, slot.into(), BUFFERS + 100 * u64::from(slot), 100, [WRITE, 0])
            .offer(RX, 8, slot);
    };
    (0..2).for_each(offer);
    assert!(!port.offer(0, &frame) && mock.half(device_area(RX) + 2) == 0);
    (2..8).for_each(offer);
    assert!(
        port.offer(0, &numbered(0, 789)) && port.port.stats().tx.dropped(DropReason::Oversize) == 1
    );
    assert!(port.offer(0, &frame) && peek(&mock.memory, BUFFERS + 12, 250) == frame);
    assert_eq!(
        (mock.half(BUFFERS + 10), [2, 8, 16, 24].map(|at| mock.half(device_area(RX) + at))),
        (3, [3, 100, 100, 62])
    );
}

#[test]
fn a_packed_ring_of_any_size_goes_round_and_resumes_from_its_base() {
    let (mut port, mock, _socket) = linked("", MODERN | PACKED, 5);
    let marks = |count: u64| if (count / 5).is_multiple_of(2) { AVAILABLE } else { USED };
    for (nth, frame) in (0..).zip(sequence(13, 60)) {
        let (first, second, id) = (2 * nth, 2 * nth + 1, 1000 + nth as u16);
        mock.poke(BUFFERS, &plain(&frame)).set(
            TX,
            second % 5,
            BUFFERS + 12,
            60,
            [id, marks(second)],
        );
        mock.set(TX, first % 5, BUFFERS, 12, [0, marks(first) | NEXT]);
        assert!(port.poll() == [frame] && port.poll().is_empty());
        let used = if marks(first) == AVAILABLE { AVAILABLE | USED } else { 0 };
        assert_eq!([12, 14].map(|at| mock.half(table(TX) + first % 5 * 16 + at)), [id, used]);

        let next = second + 1;
        let base = ((next % 5) | (u64::from(marks(next) == AVAILABLE) << 15)) * 0x1_0001;
        assert_eq!(mock.ask(11, &[TX]), TX | base << 32);
        assert!(!port.port.info().link_up);
        mock.tell(10, &[TX | base << 32], &[]).start().settle();
    }
}

#[test]
fn memory_may_be_remapped_and_rings_disabled_under_traffic() {
    let (mut port, mock, _socket) = linked("", MODERN | PROTOCOL, 8);
    assert!(!port.port.info().link_up, "rings begin disabled");
    let enable =
        |on: u64| _ = mock.tell(18, &[RX | on << 32], &[]).tell(18, &[TX | on << 32], &[]).settle();
    enable(1);
    let frames = sequence(160, 100);
    let arrived = std::thread::scope(|scope| {
        let poller = scope.spawn(|| port.receive(frames.len()));
        for (round, frames) in (0..).zip(frames.chunks(8)) {
            // Each round has another file after the first, and a frame that lies in both.
            let more = memory(4096);
            mock.line.say(
                [5, 9],
                &[2, SIZE, 4096, USER / 2, 0, 0, SIZE, USER, 0],
                &[more.as_fd(), mock.memory.as_fd()],
            );
            assert_eq!(mock.line.hear().1, [0]);
            let astride = plain(&frames[0]);
            more.write_all_at(&astride[20..], 0).unwrap();
            mock.poke(SIZE - 20, &astride[..20]).set(TX, 0, SIZE - 20, 112, [0, 0]).offer(TX, 8, 0);
            for (slot, frame) in (1..).zip(&frames[1..]) {
                mock.send(slot, BUFFERS + 128 * u64::from(slot), &plain(frame));
                enable((slot % 2).into());
            }
            eventually("all are used", || mock.half(device_area(TX) + 2) == 8 * (round + 1));
        }
        poller.join().unwrap()
    });
    assert!(arrived == frames && port.port.stats().rx.total_dropped() == 0);
    enable(0);
    mock.send(0, BUFFERS, &plain(&frames[0]));
    assert!(port.poll().is_empty() && mock.half(device_area(TX) + 2) == 160);
    assert!(mock.ask(11, &[TX]) == TX | 161 << 32 && port.poll().is_empty());
    assert_eq!(
        port.port.stats().rx.dropped(DropReason::Stopped),
        1,
        "a ring that stops has its frames counted"
    );
}

#[test]
fn checksums_and_segments_that_were_offered_are_carried_out() {
    let (mut port, mock, _socket) = linked("tso=1", MODERN | CSUM | HOST_TSO4, 8);
    let tcp = |sequence: u32, id: u16, payload: &[u8]| {
        let mut ip = etherparse::Ipv4Header::new(
            0,
            64,
            etherparse::IpNumber::TCP,
            [10, 0, 0, 1],
            [10, 0, 0, 2],
        )
        .unwrap();
        ip.identification = id;
        let mut frame = Vec::new();
        let network =
            ethernet().ip(etherparse::IpHeaders::Ipv4(ip, etherparse::Ipv4Extensions::default()));
        network.tcp(1, 2, sequence, 9).write(&mut frame, payload).unwrap();
        frame
    };
    // As Linux leaves it: the checksum has the sum of the pseudo-header.
    let unfinished = |kind: u8, size: u16, payload: &[u8]| {
        let mut frame = tcp(0, 0, payload);
        frame[50..52].copy_from_slice(&(0x1403 + 6 + 20 + payload.len() as u16).to_be_bytes());
        [&[1, kind], &[54, size, 34, 16, 0].map(u16::to_le_bytes).concat()[..], &frame].concat()
    };
    let payload = noise(1, 50_000);
    mock.send(0, BUFFERS, &unfinished(0, 0, &payload[..99])).send(
        1,
        2 * BUFFERS,
        &unfinished(1, 1000, &payload),
    );
    let mut wild = unfinished(0, 0, &[]);
    wild[7] = 0xff;
    mock.send(2, BUFFERS + 4096, &wild);

    let mut arrived = port.poll();
    // The rest of a packet that is half cut up survives a change of the ring's eventfd.
    mock.tell(13, &[TX], &[mock.call.as_fd()]).settle();
    arrived.extend(port.poll());
    let pieces =
        (0..).zip(payload.chunks(1000)).map(|(nth, piece)| tcp(1000 * u32::from(nth), nth, piece));
    assert!(arrived.into_iter().eq(std::iter::once(tcp(0, 0, &payload[..99])).chain(pieces)));
    assert_eq!(
        (
            extra(&port.port, "rx_offloaded_pieces"),
            port.port.stats().rx.dropped(DropReason::Malformed)
        ),
        (50, 1)
    );

    mock.send(3, 2 * BUFFERS, &unfinished(1, 1000, &payload)).send(
        4,
        BUFFERS,
        &plain(&numbered(0, 60)),
    );
    assert_eq!(port.poll().len(), 32);
    port.port.stop();
    assert_eq!(port.port.stats().rx.dropped(DropReason::Stopped), 18 + 1);
}

#[test]
fn each_side_is_woken_only_when_it_asks() {
    let frame = plain(&numbered(0, 60));
    let arm = |port: &mut TestPort| port.rx[0].arm(&mut Sleeper::default());
    let calls = |port: &mut TestPort, mock: &FrontEnd| {
        raised(&mock.call);
        assert_eq!(port.poll().len(), 1);
        raised(&mock.call)
    };

    let (mut port, mock, _socket) = linked("", MODERN, 8);
    assert_eq!(mock.half(device_area(TX)), 1);
    arm(&mut port);
    assert_eq!(mock.half(device_area(TX)), 0);
    assert_eq!(
        [0, 1].map(|flag| calls(
            &mut port,
            mock.poke(driver_area(TX), &[flag]).send(0, BUFFERS, &frame)
        )),
        [1, 0]
    );
    assert_eq!(mock.half(device_area(TX)), 1);

    let (mut port, mock, _socket) = linked("", MODERN | EVENT_IDX, 8);
    mock.poke(driver_area(TX) + 4 + 2 * 8, &[2, 0]);
    assert_eq!([0; 4].map(|_| calls(&mut port, mock.send(0, BUFFERS, &frame))), [0, 0, 1, 0]);
    arm(&mut port);
    assert_eq!(mock.half(device_area(TX) + 4 + 8 * 8), 4);

    let (mut port, mock, _socket) = linked("", MODERN | EVENT_IDX | PACKED, 8);
    mock.poke(BUFFERS, &frame);
    // Always, never, at this place of the other lap, and at this place.
    let requests = [(0, [0, 0, 0]), (1, [0, 0, 1]), (2, [2, 0, 2]), (3, [3, 0x80, 2])];
    let send = |(slot, wish): (u64, [u8; 3])| {
        calls(
            &mut port,
            mock.poke(driver_area(TX), &wish).set(TX, slot, BUFFERS, 72, [0, AVAILABLE]),
        )
    };
    assert_eq!(requests.map(send), [1, 0, 0, 1]);
    assert_eq!(mock.half(device_area(TX) + 2), 1);
    arm(&mut port);
    assert_eq!(mock.half(device_area(TX) + 2), 0);
}

#[test]
fn a_message_may_come_in_pieces_and_a_second_front_end_is_told_no() {
    let (mut port, mock, socket) = linked("queues=3", MODERN, 8);
    for byte in [17_u32, 1, 0].map(u32::to_le_bytes).concat() {
        mock.line.send(&[byte], &[]);
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
    assert_eq!(mock.line.hear().1, [3]);
    FrontEnd::call(&socket).line.until_hung_up();
    socket.until_complaint(&mut port, "has a peer already");
    assert!(port.port.info().link_up);
}

#[test]
fn rings_that_were_not_offered_cost_no_descriptor() {
    pollmode_testbed::require!(pollmode_testbed::host::alone());
    let (_port, mock, _socket) = linked("queues=1", MODERN, 8);
    let before = pollmode_testbed::host::ResourceUsage::now();
    (2..256).for_each(|ring| _ = mock.tell(13, &[ring], &[mock.call.as_fd()]));
    mock.settle();
    assert_eq!(pollmode_testbed::host::ResourceUsage::now(), before);
}

#[test]
fn the_sockets_file_gets_its_owner_group_and_mode() {
    require!(host::root());
    let socket = Socket::new();
    for (arguments, expected) in [
        ("owner=nobody,mode=600", (65534, 0, 0o600)),
        ("group=4321", (0, 4321, 0o660)),
        ("owner=7,group=root,mode=0666", (7, 0, 0o666)),
    ] {
        let _port = TestPort::new(&socket.vhost(arguments));
        let file = std::fs::metadata(socket.path()).unwrap();
        assert_eq!((file.uid(), file.gid(), file.mode() & 0o777), expected);
    }
    for (arguments, says) in [
        ("owner=no-such-user", "no user `no-such-user`"),
        ("group=no-such-group", "no group `no-such-group`"),
        ("mode=rw", "such as 660"),
        ("mode=4777", "such as 660"),
        ("client=1,mode=660", "a client makes no"),
    ] {
        crate::assert_says(&TestPort::error_of(&socket.vhost(arguments)), &[says]);
    }
}
