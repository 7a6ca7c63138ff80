//! Reaching another worker, and the workers' state.

use std::time::Duration;

use pollmode::header::{Frame, Headers, MacAddr};
use pollmode::testkit::Bench;
use pollmode::{App, MacFilter, Rss, RssConfig, RssFields, RssOnly};
use pollmode_testbed::frames::{numbered, sequence, serial};
use pollmode_testbed::{capture, eventually};

use crate::waiting::file_ports;
use crate::{assert_balanced, connected};

#[test]
fn a_handed_packet_keeps_its_input_its_route_and_its_order() {
    let mut app = connected(["net_null0", "net_null1"]);
    app.stage(|burst, worker| {
        if worker.is_handed() {
            assert!(
                burst.iter().all(|packet| serial(packet.data()) as usize % 4 == worker.index())
            );
        } else {
            burst
                .drain()
                .for_each(|packet| worker.hand_to(serial(packet.data()) as usize % 4, packet));
        }
    })
    .workers(3);
    (app.port_config(0).rss, app.port_config(1).rss) = (Rss::Off, Rss::Off);
    let mut bench = Bench::new(app).unwrap();
    (0..400).for_each(|nth| _ = bench.feed(nth as usize / 4 % 2, numbered(nth, 60)));
    bench.run();
    for output in [0, 1] {
        let serials: Vec<_> = bench.sent(output).iter().map(|frame| serial(frame)).collect();
        for owner in 0..3 {
            let expected =
                (0..400).filter(|nth| nth % 4 == owner && *nth as usize / 4 % 2 != output);
            assert!(serials.iter().copied().filter(|nth| nth % 4 == owner).eq(expected));
        }
    }
    let stats = bench.snapshot();
    assert_eq!((stats.counter("handed"), stats.dropped("no_such_worker")), (300, 100));
    assert_balanced(&stats);
}

#[test]
fn live_packets_for_a_busy_worker_are_counted_and_hold_up_no_others() {
    let mut app = connected(["net_null0", "net_null1"]);
    app.port_config(0).rss = Rss::Off;
    app.stage(|burst, worker| {
        burst.filter_from(0, |packet| {
            let is_anothers = serial(packet.data()) % 2 != worker.index() as u32;
            if is_anothers {
                worker.hand_to(1, packet);
            } else {
                return Some(packet);
            }
            None
        });
    })
    .workers(2);
    let mut bench = Bench::new(app).unwrap();
    for nth in 0..3000 {
        bench.feed(0, numbered(nth, 60)).step(0);
    }
    assert_eq!((bench.sent(1).len(), bench.snapshot().dropped("worker_busy")), (1500, 1500 - 1024));
    assert_eq!(bench.run().sent(1).len(), 1024);
    assert_balanced(&bench.snapshot());
}

#[test]
fn a_file_waits_for_a_slow_worker_and_the_run_ends_only_when_all_has_left() {
    let (folder, frames) = (tempfile::tempdir().unwrap(), sequence(30_000, 60));
    let mut app = App::new();
    let [input, output] = file_ports(&mut app, folder.path(), "file", &frames);
    app.port_config(input).rss = Rss::Off;
    app.route(input, output);
    app.exit_on_eof();
    app.stage(|burst, worker| {
        if worker.index() == 0 {
            burst.drain().for_each(|packet| worker.hand_to(1, packet));
        } else if burst.iter().any(|packet| serial(packet.data()).is_multiple_of(9_900)) {
            std::thread::sleep(Duration::from_millis(200));
        }
    })
    .workers(2);
    let service = app.start().unwrap();
    service.wait().unwrap();
    assert!(capture::read(folder.path().join("file-out.pcap")) == frames);
    assert_balanced(&service.snapshot());
}

#[test]
fn a_file_that_waits_for_its_output_holds_up_no_live_packet() {
    let folder = tempfile::tempdir().unwrap();
    let (mut app, pipe) =
        (connected(["net_null0", "net_null1"]), folder.path().join("file-out.pcap"));
    pollmode_testbed::host::run(&format!("mkfifo {}", pipe.display()));
    let reader = std::fs::File::options().read(true).write(true).open(pipe).unwrap();
    let [input, unread] = file_ports(&mut app, folder.path(), "file", &sequence(30_000, 60));
    app.route(input, unread);
    app.stage(|burst, worker| {
        if !worker.is_handed() {
            burst.drain().for_each(|packet| worker.hand_to(0, packet));
        }
    });
    let service = app.start().unwrap();
    eventually("live packets pass", || service.snapshot().forwards[0].sent > 200_000);
    drop(reader);
    let _ = service.stop();
    assert_balanced(&service.snapshot());
}

#[test]
fn workers_that_flood_each_other_account_for_every_packet_at_the_stop() {
    let mut app = connected(["net_null0", "net_null1"]);
    (app.port_config(0).rss, app.port_config(1).rss) = (Rss::Any, Rss::Any);
    app.stage(|burst, worker| {
        pollmode_testbed::allocations::forbidden(|| {
            if !worker.is_handed() {
                burst.drain().for_each(|packet| {
                    worker.hand_to((worker.index() + 1) % worker.workers(), packet);
                });
            }
        });
    })
    .workers(3);
    let service = app.start().unwrap();
    eventually("many are handed on", || service.snapshot().counter("handed") > 200_000);
    service.stop().unwrap();
    let stats = service.snapshot();
    assert_balanced(&stats);
    let stage = &stats.forwards[0];
    assert_eq!(
        (stage.generated, stage.consumed),
        (0, stats.dropped("worker_busy") + stats.dropped("stopped"))
    );
}

#[test]
fn a_worker_knows_where_a_flow_arrives() {
    let settings: [fn(&mut RssConfig); 4] = [
        |_| (),
        |rss| rss.symmetric = true,
        |rss| rss.options.only = RssOnly::L3_SRC,
        |rss| (rss.fields, rss.table) = (RssFields::IP, Some(vec![2, 0, 0, 1])),
    ];
    for change in settings {
        let (mut app, mut rss) =
            (connected(["net_null0", "net_null1"]), RssConfig::new(RssFields::all()));
        change(&mut rss);
        app.port_config(0).rss = Rss::Toeplitz(rss);
        app.stage(|burst, worker| {
            for flow in burst.parse().connections() {
                assert_eq!(worker.worker_of(0, flow.unwrap()), Some(worker.index()));
                worker.count(["first", "second", "third"][worker.index()], 1);
            }
        })
        .workers(3);
        let mut bench = Bench::new(app).unwrap();
        for nth in 0..=255 {
            bench.feed(
                0,
                Frame::udp(([10, nth, 0, 1], 9).into(), ([10, 0, 0, 2], nth.into()).into(), b""),
            );
            bench.feed(0, Frame::tcp(([nth; 16], 9).into(), ([7; 16], 80).into(), 0, b""));
        }
        let stats = bench.run().snapshot();
        assert!(["first", "second", "third"].iter().all(|name| stats.counter(name) > 50));
    }
}

#[test]
fn a_handle_reaches_one_worker_or_all_and_fails_before_and_after() {
    let mut app = connected(["net_null0,no-rx=1", "net_null1,no-rx=1"]);
    let stage = app.stage_with(|index| vec![index], |_, _, _| ()).workers(3).handle();
    assert!(stage.ask(|_, _| ()).wait().unwrap_err().to_string().contains("start the app"));
    let service = app.start().unwrap();
    // The workers are asleep by now.
    std::thread::sleep(Duration::from_millis(50));
    stage.tell(1, |state, _| state.push(7)).unwrap();
    stage.tell_all(|state, worker| state.push(worker.workers())).unwrap();
    assert_eq!(
        stage.ask(|state, _| state.clone()).wait().unwrap(),
        [vec![0, 3], vec![1, 7, 3], vec![2, 3]]
    );
    assert!(stage.tell(3, |_, _| ()).unwrap_err().to_string().contains("no worker 3"));
    let inner = stage.clone();
    assert_eq!(
        stage.ask(move |_, _| inner.ask(|_, _| ()).wait().is_err()).wait().unwrap(),
        [true; 3]
    );

    let port = &service.ports()[0];
    let mut filter = MacFilter::promiscuous();
    filter.mac = Some(MacAddr([2; 6]));
    port.set_filter(filter).unwrap();
    let status = || {
        stage.ask(|_, worker| (worker.mac(0), worker.mtu(0), worker.is_link_up(0))).wait().unwrap()
            [0]
    };
    eventually("it sees the address", || status() == (MacAddr([2; 6]), 1500, true));
    port.stop();
    let mut config = port.info().config;
    config.mtu = Some(1300);
    port.configure(config).unwrap();
    eventually("it sees the link and the MTU", || status() == (MacAddr([2; 6]), 1300, false));

    service.stop().unwrap();
    assert!(stage.ask(|_, _| ()).wait().unwrap_err().to_string().contains("stopped"));
}

#[test]
fn what_the_hooks_send_leaves_first_and_last() {
    let (folder, frames) = (tempfile::tempdir().unwrap(), sequence(100, 60));
    let mut app = App::new();
    let [input, output] = file_ports(&mut app, folder.path(), "file", &frames);
    app.route(input, output);
    app.exit_on_eof();
    app.stage_with(|_| 0, |seen, burst, _| *seen += burst.len() as u8)
        .on_start(move |_, worker| worker.send_frame(output, &Frame::ethernet(0x88b5, b"hello")))
        .on_stop(move |seen, worker| worker.send_frame(output, &Frame::ethernet(0x88b5, &[*seen])));
    app.start().unwrap().wait().unwrap();
    let written = capture::read(folder.path().join("file-out.pcap"));
    let payload = |frame: &[u8]| Headers::parse(frame).unwrap().payload().to_vec();
    assert_eq!(
        (payload(&written[0]), &written[1..101], payload(&written[101])),
        (b"hello".to_vec(), &frames[..], vec![100])
    );
}

#[test]
fn a_state_that_cannot_be_made_fails_the_start() {
    let mut app = connected(["net_null0", "net_null1"]);
    app.try_stage_with(
        |_| pollmode::lookup::FlowTable::<u8, u8>::new(0, Duration::MAX),
        |_, _, _| (),
    )
    .name("table");
    let error = app.start().unwrap_err().to_string();
    assert!(error.contains("table") && error.contains("capacity of 0"), "{error}");
}
