//! Which inputs wait for a full output, and for how long.

use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use pollmode::testkit::Bench;
use pollmode::{App, Mbuf, PortId};
use pollmode_testbed::frames::{Frame, sequence, serial};
use pollmode_testbed::{capture, eventually};

use crate::assert_balanced;

/// Adds a port that reads `frames` from a file, and one that writes `NAME-out.pcap`.
pub fn file_ports(app: &mut App, folder: &Path, name: &str, frames: &[Frame]) -> [PortId; 2] {
    let [input, output] = ["in", "out"].map(|side| folder.join(format!("{name}-{side}.pcap")));
    capture::write(&input, frames);
    [
        format!("net_pcap_{name}_in,rx_pcap={}", input.display()),
        format!("net_pcap_{name}_out,tx_pcap={}", output.display()),
    ]
    .map(|device| app.port(&device).unwrap())
}

fn sorted_serials(file: impl AsRef<Path>) -> Vec<u32> {
    let mut serials: Vec<_> = capture::read(file).iter().map(|frame| serial(frame)).collect();
    serials.sort_unstable();
    serials
}

#[test]
fn a_full_output_holds_up_only_the_file_whose_packets_wait() {
    let (folder, frames) = (tempfile::tempdir().unwrap(), sequence(5000, 60));
    let mut app = App::new();
    let [held, slow] = file_ports(&mut app, folder.path(), "held", &frames);
    let [free, fast] = file_ports(&mut app, folder.path(), "free", &frames);
    let (go, gate) = app.channel("go", 1);
    app.route(held, slow);
    app.route(free, fast);
    let mut is_first = true;
    // Each packet makes 40, which is more than any one burst holds.
    app.stage(move |burst, worker| {
        if std::mem::take(&mut is_first) {
            gate.receive_blocking();
        }
        for packet in burst.iter().filter(|packet| serial(packet.data()) < 32) {
            let port = if worker.input() == held { slow } else { fast };
            (1..40).for_each(|_| worker.send_copy(port, packet));
        }
    });
    app.reserve(4000);
    app.exit_on_eof();
    let service = app.start().unwrap();
    service.ports()[slow].set_tx_queue_stopped(0, true).unwrap();
    go.try_send(()).unwrap();

    let all = 5000 + 32 * 39;
    eventually("the other file is forwarded", || service.snapshot().ports[fast].tx.packets == all);
    sleep(Duration::from_millis(1500));
    assert_eq!(service.snapshot().ports[held].rx.packets, 32);
    service.ports()[slow].set_tx_queue_stopped(0, false).unwrap();
    service.wait().unwrap();
    let [slow, fast] = ["held", "free"].map(|name| folder.path().join(format!("{name}-out.pcap")));
    let written = capture::read(slow);
    assert!(written.len() as u64 == all && written == capture::read(fast));
    assert!(written.is_sorted_by_key(|frame| serial(frame)));
    assert_balanced(&service.snapshot());
}

#[test]
fn stages_that_feed_each_other_lose_nothing_of_a_file() {
    const LAPS: u8 = 5;
    for (workers, is_one_ring) in [(1, false), (2, false), (1, true)] {
        let (folder, frames) = (tempfile::tempdir().unwrap(), sequence(30_000, 60));
        let mut app = App::new();
        let [file, out] = file_ports(&mut app, folder.path(), "laps", &frames);
        let back = app.ring("back");
        let forth = if is_one_ring { back } else { app.ring("forth") };
        app.stage(move |burst, worker| {
            for mut packet in burst.drain() {
                let lap = if worker.input() == file { 0 } else { packet.data()[0] + 1 };
                packet.data_mut()[0] = lap;
                worker.send(if lap == LAPS { out } else { forth }, packet);
            }
        })
        .inputs([file, back])
        .workers(workers);
        if !is_one_ring {
            app.route(forth, back);
            app.stage(|_, _| ()).inputs([forth]).workers(workers);
        }
        app.exit_on_eof();
        let service = app.start().unwrap();
        service.wait().unwrap();
        assert!(sorted_serials(folder.path().join("laps-out.pcap")).into_iter().eq(0..30_000));
        assert_balanced(&service.snapshot());
    }
}

#[test]
fn stages_that_feed_each_other_do_not_stall_on_live_traffic() {
    let mut app = crate::connected(["net_null0", "net_null1"]);
    let (forth, back) = (app.ring("forth"), app.ring("back"));
    app.route(forth, back);
    // On its second lap each packet becomes three, which is more than both rings hold.
    app.stage(move |burst, worker| {
        for mut packet in burst.drain() {
            let lap = if worker.input() == 0 { 0 } else { packet.data()[0] + 1 };
            packet.data_mut()[0] = lap;
            (1..3).filter(|_| lap == 1).for_each(|_| worker.send_copy(forth, &packet));
            worker.send(if lap == 2 { 1 } else { forth }, packet);
        }
    })
    .inputs([0, back]);
    app.stage(|_, _| ()).inputs([forth]);
    app.burst(256);
    app.reserve(2000);
    let mut bench = Bench::new(app).unwrap();
    sequence(1024, 60).into_iter().for_each(|frame| _ = bench.feed(0, frame));
    [0, 0, 0, 0, 1, 1, 1, 1].into_iter().for_each(|worker| _ = bench.step(worker));
    let stats = bench.run().snapshot();
    assert_eq!((stats.ports[1].tx.packets, stats.dropped("queue_full")), (3 * 1024, 0));
}

#[test]
fn a_files_packets_that_a_timer_sends_wait_too() {
    let (folder, frames) = (tempfile::tempdir().unwrap(), sequence(3000, 60));
    let mut app = App::new();
    let [file, out] = file_ports(&mut app, folder.path(), "late", &frames);
    let (go, gate) = app.channel("go", 1);
    app.stage_with(|_| Vec::<Mbuf>::new(), |kept, burst, _| kept.extend(burst.drain())).on_message(
        gate,
        move |kept, (), worker| {
            // Making a packet in the same call does not turn the others into live traffic.
            worker.send_copy(file, &kept[0]);
            kept.drain(..).for_each(|packet| worker.send(out, packet));
            worker.count("released", 1);
        },
    );
    app.reserve(3000);
    let service = app.start().unwrap();
    eventually("all are kept", || service.snapshot().forwards[0].received == 3000);
    service.ports()[out].set_tx_queue_stopped(0, true).unwrap();
    go.try_send(()).unwrap();
    eventually("they are released", || service.snapshot().counter("released") == 1);
    service.ports()[out].set_tx_queue_stopped(0, false).unwrap();
    eventually("they are sent", || service.snapshot().ports[out].tx.packets == 3000);
}

#[test]
fn an_app_that_loses_some_of_its_file_fails() {
    let (folder, mut app) = (tempfile::tempdir().unwrap(), App::new());
    let [file, out] = file_ports(&mut app, folder.path(), "lossy", &sequence(100, 60));
    app.route(file, out);
    // No port can cut a packet into pieces of no bytes.
    app.stage(|burst, _| burst[0].set_segment_size(0));
    app.exit_on_eof();
    let service = app.start().unwrap();
    let error = service.wait().unwrap_err().to_string();
    assert!(error.contains("could not send 4 of the input's packets (malformed)"), "{error}");
    let stage = &service.snapshot().forwards[0];
    assert_eq!((stage.sent, stage.dropped), (96, 4));
}

#[test]
fn a_stage_that_is_blocked_for_long_does_not_fail_the_run() {
    let (folder, mut app) = (tempfile::tempdir().unwrap(), App::new());
    let [file, out] = file_ports(&mut app, folder.path(), "paged", &sequence(10, 60));
    app.route(file, out);
    // As if it printed to a pager, for longer than a worker may take to answer.
    app.stage(|_, _| sleep(Duration::from_secs(12)));
    app.exit_on_eof();
    app.start().unwrap().wait().unwrap();
    assert!(sorted_serials(folder.path().join("paged-out.pcap")).into_iter().eq(0..10));
}

#[test]
fn a_ring_with_only_live_traffic_neither_delays_nor_fails_the_end() {
    let (folder, mut app) = (tempfile::tempdir().unwrap(), App::new());
    let [file, out] = file_ports(&mut app, folder.path(), "ringed", &sequence(5000, 60));
    let live = app.port("net_null0").unwrap();
    let (files_ring, live_ring) = (app.ring("files"), app.ring("live"));
    for (from, to) in [(file, files_ring), (files_ring, out), (live, live_ring), (live_ring, live)]
    {
        app.route(from, to);
    }
    app.stage(|_, _| ()).inputs([file, live]);
    // No port can cut a packet into pieces of no bytes, so these are dropped.
    app.stage(|burst, _| burst[0].set_segment_size(0)).inputs([live_ring]);
    app.stage(|_, _| sleep(Duration::from_millis(5))).inputs([files_ring]);
    app.exit_on_eof();
    let service = app.start().unwrap();
    eventually("the run ends", || service.has_stopped());
    service.wait().unwrap();
    assert!(sorted_serials(folder.path().join("ringed-out.pcap")).into_iter().eq(0..5000));
}
