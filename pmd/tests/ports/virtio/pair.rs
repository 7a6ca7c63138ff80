//! Our front end with our back end.

use pollmode::{DropReason, PortConfig};
use pollmode_testbed::frames::{mixed, numbered, sequence, serial};
use pollmode_testbed::test_port::TestPort;
use pollmode_testbed::{eventually, extra};

use super::Socket;
use crate::assert_says;

fn linked(
    back: &str,
    front: &str,
    change: [fn(&mut PortConfig); 2],
) -> (TestPort, TestPort, Socket) {
    let socket = Socket::new();
    let back = TestPort::with(&socket.vhost(back), change[0]).unwrap();
    let front = TestPort::with(&socket.virtio_user(front), change[1]).unwrap();
    front.until_link(true);
    assert!(back.port.info().link_up);
    (back, front, socket)
}

#[test]
fn every_kind_of_ring_carries_jumbo_frames_past_the_end_of_its_indices() {
    for kind in 0..8 {
        let [packed, in_order, mergeable] = [1, 2, 4].map(|bit| u8::from(kind & bit != 0));
        let arguments =
            format!("packed_vq={packed},in_order={in_order},mrg_rxbuf={mergeable},queue_size=64");
        let (mut back, mut front, _socket) =
            linked("", &arguments, [|_| (), |port| port.mtu = Some(9000)]);
        let datapath = front.port.info().datapath;
        assert_eq!(
            ["packed", "in order", "mergeable"].map(|word| u8::from(datapath.contains(word))),
            [packed, in_order, mergeable]
        );
        let (jumbo, small) = (mixed(300, 9014), sequence(60, 60));
        front.expect_to_reach(&mut back, &jumbo, 10);
        back.expect_to_reach(&mut front, &jumbo, 10);
        for _ in 0..if kind < 3 { 1100 } else { 10 } {
            front.expect_to_reach(&mut back, &small, 60);
            back.expect_to_reach(&mut front, &small, 60);
        }
        front.finish();
        back.finish();
    }
}

#[test]
fn either_end_may_have_fewer_queues() {
    let three: fn(&mut PortConfig) = |port| (port.rx_queues, port.tx_queues) = (3, 3);
    for (offer, change) in
        [("", [three, |_| ()]), ("", [|_| (), three]), ("queues=2", [three, three])]
    {
        let (back, front, _socket) = linked(offer, "", change);
        let mut ends = [back, front];
        for _ in 0..2 {
            let [sender, receiver] = &mut ends;
            let queues = sender.tx.len();
            (0..queues).for_each(|queue| sender.send(queue, &[numbered(queue as u32, 60)]));
            let mut arrived: Vec<_> =
                receiver.receive(queues).iter().map(|frame| serial(frame)).collect();
            arrived.sort_unstable();
            assert!(arrived.into_iter().eq(0..queues as u32));
            ends.reverse();
        }
    }
}

#[test]
fn a_back_end_keeps_its_front_end_through_a_stop() {
    let (mut back, mut front, _socket) = linked("", "packed_vq=1", [|_| (); 2]);
    let frames = sequence(20, 60);
    front.send(0, &frames[..10]);
    back.port.stop();
    front.send(0, &frames[10..]);
    back.port.start().unwrap();
    assert!(back.receive(10) == frames[10..]);
    assert_eq!(
        (back.port.stats().rx.dropped(DropReason::Stopped), extra(&back.port, "connections")),
        (10, 1)
    );
}

#[test]
fn a_front_end_reads_what_a_back_end_left_and_counts_what_it_did_not_take() {
    let (mut back, mut front, socket) = linked("", "", [|_| (); 2]);
    let frames = mixed(20, 5000);
    back.send(0, &frames);
    back.port.stop();
    front.send(0, &frames[..7]);
    back.finish();
    assert!(front.receive(20) == frames);
    eventually("the rest is counted", || extra(&front.port, "tx_left_in_rings") == 7);

    let mut back = TestPort::new(&socket.vhost(""));
    front.until_link(true);
    back.send(0, &frames);
    front.port.stop();
    assert_eq!(front.port.stats().rx.dropped(DropReason::Stopped), 20);
}

#[test]
fn what_cannot_be_done_is_refused_with_what_to_do() {
    let socket = Socket::new();
    assert_says(&TestPort::error_of("net_vhost0"), &["iface"]);
    assert_says(
        &TestPort::error_of(&socket.vhost("iommu-support=1")),
        &["not supported", "iommu_platform"],
    );
    assert_says(
        &TestPort::error_of(&socket.vhost("postcopy-support=1")),
        &["not supported", "turn it off"],
    );
    assert_says(
        &TestPort::error_of(&socket.virtio_user("queue_size=1000")),
        &["power of two", "1024"],
    );
    assert_says(
        &TestPort::error_of("virtio_user0,path=/dev/vhost-vdpa-0"),
        &["not supported", "/dev/vhost-net"],
    );
    assert_says(&TestPort::error_of("net_virtio_pci0,dev=eth0"), &["not a PCI address"]);
    assert_says(
        &TestPort::error_of("net_virtio_pci0,dev=ffff:ff:1f.7"),
        &["not a virtio network device"],
    );

    assert_says(
        &TestPort::error_of("net_vhost0,iface=/dev/null"),
        &["is not a socket", "another name"],
    );
    let mut small = pollmode::Config::default();
    small.memory.buffer_size = 1024;
    small.add_port(socket.virtio_user("mrg_rxbuf=0").parse().unwrap(), PortConfig::default());
    let refusal = pollmode::Runtime::start(pollmode::Plan::new(small).unwrap()).unwrap_err();
    assert_says(&refusal.to_string(), &["cannot spread a frame", "larger buffers"]);

    let mut front = TestPort::new(&socket.virtio_user(""));
    socket.until_complaint(&mut front, "one end must be the socket's server");
    let _back = TestPort::new(&socket.vhost("iommu-support=0"));
    assert_says(
        &TestPort::error_of(&socket.virtio_user("server=1")),
        &["is in use", "be its client"],
    );
}
