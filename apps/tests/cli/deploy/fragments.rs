//! A datagram's fragments go with its connection, in a deployment and in the README's splitter.

use pollmode_testbed::frames::{self, Frame};
use pollmode_testbed::tunnels::wrapped;
use pollmode_testbed::{eventually, require};

use super::Cables;
use crate::process::Folder;

const CONNECTIONS: u8 = 120;

/// Every byte of its payload is its connection's number, and so is the last of each of its fragments.
fn datagram(connection: u8, is_ipv6: bool, len: usize) -> Frame {
    let ip = if is_ipv6 {
        frames::ethernet().ipv6([1; 16], [2; 16], 9)
    } else {
        frames::ethernet().ipv4([1; 4], [2; 4], 9)
    };
    let mut frame = Vec::new();
    ip.udp(1000 + u16::from(connection), 2049).write(&mut frame, &vec![connection; len]).unwrap();
    frame
}

fn fragments(frame: &Frame, id: u16, size: usize) -> Vec<Frame> {
    let is_ipv6 = frame[14] >> 4 == 6;
    let (headers, payload) = frame.split_at(if is_ipv6 { 54 } else { 34 });
    let piece = |(nth, part): (usize, &[u8])| {
        let (mut headers, has_more) = (headers.to_vec(), (nth + 1) * size < payload.len());
        let (offset, len) = ((nth * size) as u16, part.len() as u16);
        if is_ipv6 {
            headers.extend(
                [
                    &[17, 0][..],
                    &(offset | u16::from(has_more)).to_be_bytes(),
                    &u32::from(id).to_be_bytes(),
                ]
                .concat(),
            );
            headers[18..21].copy_from_slice(&[&(len + 8).to_be_bytes()[..], &[44]].concat());
        } else {
            headers[16..22].copy_from_slice(
                [len + 20, id, (offset / 8) | (u16::from(has_more) << 13)]
                    .map(u16::to_be_bytes)
                    .as_flattened(),
            );
        }
        [&headers, part].concat()
    };
    payload.chunks(size).enumerate().map(piece).collect()
}

/// Splits `frames` in both ways. Returns for each way which outputs each connection was seen on.
fn split(frames: &[Frame]) -> [Vec<Vec<usize>>; 2] {
    let folder = Folder::with_input(frames);
    let outputs = || {
        let (parts, mut seen) = (
            [0, 1, 2].map(|nth| folder.frames(&format!("{nth}.pcap"))),
            vec![Vec::new(); CONNECTIONS.into()],
        );
        for (output, part) in parts.iter().enumerate() {
            part.iter().for_each(|frame| seen[usize::from(frame[frame.len() - 1])].push(output));
        }
        assert_eq!(parts.concat().len(), frames.len());
        seen.iter_mut().for_each(Vec::dedup);
        seen
    };
    let ports = [0, 1, 2]
        .map(|nth| format!("ports.o{nth} = {{ driver = 'pcap', tx_pcap = '{nth}.pcap' }}\n"))
        .concat();
    let forward = "forward = [{ from = 'in', to = ['o0', 'o1', 'o2'], spread = 'inner_hash' }]";
    folder.write("main.toml", format!("exit_on_eof = true\nports.in = {{ driver = 'pcap', rx_pcap = 'in.pcap' }}\n{ports}{forward}"));
    folder.pollmode("run main.toml").wait().printed(&[]);
    let deployed = outputs();
    let splitter = "testpmd --vdev net_pcap0,rx_pcap=in.pcap,tx_pcap=0.pcap,tx_pcap=1.pcap,tx_pcap=2.pcap -- --rxq=3 --txq=3 --rss-symmetric --rss-level-inner --exit-on-eof";
    folder.pollmode(splitter).wait().printed(&[]);
    [deployed, outputs()]
}

#[track_caller]
fn assert_connections_stay_whole(frames: &[Frame]) {
    for seen in split(frames) {
        assert!(seen.iter().all(|outputs| outputs.len() == 1), "{seen:?}");
        assert!(
            (0..3).all(|output| seen.iter().filter(|outputs| outputs[0] == output).count() > 20),
            "{seen:?}"
        );
    }
}

#[test]
fn interleaved_fragments_go_with_the_whole_packets_of_their_connections() {
    let all = |connection| {
        [
            vec![datagram(connection, connection % 2 == 0, 20)],
            fragments(&datagram(connection, connection % 2 == 0, 500), connection.into(), 200),
        ]
        .concat()
    };
    let each: Vec<_> = (0..CONNECTIONS).map(all).collect();
    assert_connections_stay_whole(
        &(0..4)
            .flat_map(|nth| each.iter().map(move |frames| frames[nth].clone()))
            .collect::<Vec<_>>(),
    );
}

#[test]
fn so_they_do_in_reverse_within_a_burst_and_with_an_id_that_is_used_again() {
    let all = |connection, id, is_reversed| {
        let mut frames = [
            vec![datagram(connection, false, 20)],
            fragments(&datagram(connection, false, 500), id, 200),
        ]
        .concat();
        frames[1..].rotate_left(usize::from(is_reversed));
        frames
    };
    assert_connections_stay_whole(
        &(0..CONNECTIONS).flat_map(|nth| all(nth, nth.into(), true)).collect::<Vec<_>>(),
    );
    assert_connections_stay_whole(
        &(0..CONNECTIONS).flat_map(|nth| all(nth, 1, false)).collect::<Vec<_>>(),
    );
}

#[test]
fn so_they_do_inside_a_tunnel_that_is_fragmented_too() {
    let all = |connection| {
        let inner = [
            vec![datagram(connection, false, 20)],
            fragments(&datagram(connection, false, 500), connection.into(), 400),
        ]
        .concat();
        let outer = |(nth, frame): (u16, &Frame)| {
            fragments(&wrapped("vxlan", frame), 4 * u16::from(connection) + nth, 304)
        };
        (0..).zip(&inner).flat_map(outer).collect::<Vec<_>>()
    };
    assert_connections_stay_whole(&(0..CONNECTIONS).flat_map(all).collect::<Vec<_>>());
}

#[test]
fn a_datagram_whose_first_fragment_comes_much_later_stays_together() {
    let each: Vec<_> = (0..CONNECTIONS)
        .map(|nth| fragments(&datagram(nth, false, 500), nth.into(), 200))
        .collect();
    let frames: Vec<_> = [2, 2, 1, 0]
        .into_iter()
        .flat_map(|nth| each.iter().map(move |frames| frames[nth].clone()))
        .collect();
    assert!(split(&frames).concat().iter().all(|outputs| outputs.len() == 1));
}

#[test]
fn datagrams_stay_together_when_ids_come_again_and_when_a_mirror_doubles_each_fragment() {
    for (ids, copies, is_reversed) in [(40, 1, true), (CONNECTIONS, 2, true), (40, 2, false)] {
        let of = |nth: u8| {
            let mut pieces = fragments(&datagram(nth, false, 500), (nth % ids).into(), 200);
            pieces.rotate_right(is_reversed.into());
            pieces.into_iter().flat_map(move |piece| vec![piece; copies])
        };
        let seen = split(&(0..CONNECTIONS).flat_map(of).collect::<Vec<_>>());
        assert!(seen.concat().iter().all(|outputs| outputs.len() == 1), "{ids} {copies}: {seen:?}");
    }
}

#[test]
fn a_reload_parts_no_datagram() {
    let (mut cables, folder) = (require!(Cables::new(&["in", "a", "b"])), Folder::new());
    let ports = ["in", "a", "b"]
        .map(|it| format!("ports.{it} = {{ driver = 'af_packet', iface = '{it}' }}\n"));
    let text = |name| {
        ports.concat() + &format!("forward = [{{ name = '{name}', from = 'in', to = ['a', 'b'] }}]")
    };
    let running = folder.deploy(&text("old"));
    let each: Vec<_> =
        (0..40).map(|nth| fragments(&datagram(nth, false, 300), nth.into(), 200)).collect();
    let halves = [0, 1].map(|half| {
        cables.send(0, &each.iter().map(|pieces| pieces[half].clone()).collect::<Vec<_>>());
        let mut heard = [Vec::new(), Vec::new()];
        eventually("all have come", || {
            for (cable, heard) in (1..).zip(&mut heard) {
                heard.extend(cables.poll(cable).iter().map(|frame| frame[frame.len() - 1]));
            }
            heard.concat().len() == 40
        });
        folder.reload(&text("new")).printed(&[]);
        heard
    });
    assert_eq!(halves[0], halves[1]);
    running.terminate();
}
