//! A deployment in a program of its own, with modes of its own.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

use pollmode::deploy::{Loader, Role};
use pollmode::{Burst, Context, Service};
use pollmode_testbed::eventually;
use pollmode_testbed::network::own_loopback;
use serde::de::IgnoredAny;

const FILE: &str = "ports.a = { driver = 'null' }\nports.b = { driver = 'null' }\nforward = [{ from = 'a', to = 'b', mode = 'own' }]\n";

fn start(loader: &Loader, text: &str) -> (Service, tempfile::NamedTempFile) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    (Service::start(loader.load(&file).unwrap()).unwrap(), file)
}

fn status_of(path: &str) -> String {
    let (mut stream, mut reply) = (TcpStream::connect(own_loopback()).unwrap(), String::new());
    write!(stream, "GET {path} HTTP/1.0\r\n\r\n").unwrap();
    stream.read_to_string(&mut reply).unwrap();
    reply[9..12].to_owned()
}

#[test]
fn health_fails_while_a_worker_stalls() {
    let (is_stuck, mut loader) = (Arc::new(AtomicBool::new(false)), Loader::default());
    let switch = Arc::clone(&is_stuck);
    loader.add_mode("own", Role::Forwards, move |_: &IgnoredAny, _| {
        let is_stuck = Arc::clone(&switch);
        Box::new(move |_: &mut Burst, _: &mut Context| {
            eventually("it is let go", || !is_stuck.load(Relaxed));
        })
    });
    let (service, _file) = start(&loader, &format!("{FILE}metrics.listen = '{}'", own_loopback()));
    eventually("it is healthy", || status_of("/healthz") == "200");
    is_stuck.store(true, Relaxed);
    eventually("it is not", || status_of("/healthz") == "503");
    assert_eq!([status_of("/readyz"), status_of("/metrics")], ["503", "200"]);
    assert!(
        service.snapshot().workers[0].stalled
            && service.reload().unwrap_err().to_string().contains("worker 0 is stalled")
    );
    is_stuck.store(false, Relaxed);
    eventually("it is again", || status_of("/healthz") == "200");
    service.stop().unwrap();
    assert!(TcpStream::connect(own_loopback()).is_err() && service.reload().is_err());
}

#[test]
fn a_forwarder_keeps_its_state_until_its_own_settings_change() {
    let (made, mut loader) = (Arc::new(AtomicU32::new(0)), Loader::default());
    let counter = Arc::clone(&made);
    loader.add_mode(
        "own",
        Role::Forwards,
        move |app: &std::collections::HashMap<String, bool>, _| {
            counter.fetch_add(1, Relaxed);
            let eats = app["eats"];
            Box::new(move |burst: &mut Burst, context: &mut Context| {
                if eats {
                    context.count("bursts", 1);
                    burst.drain().for_each(|packet| context.discard(packet, "eaten"));
                }
            })
        },
    );
    let (service, file) = start(&loader, &format!("{FILE}app.eats = false"));
    std::fs::write(
        &file,
        format!(
            "{}app.eats = false",
            FILE.replacen(
                "'null'",
                "'null', rules = ['ingress pattern eth / end actions count / end']",
                1
            )
        ),
    )
    .unwrap();
    assert_eq!(
        (service.reload().unwrap(), made.load(Relaxed)),
        (vec!["port `a` has other rules".to_owned()], 1)
    );
    assert_eq!(service.snapshot().forwards[0].consumed, 0);

    std::fs::write(&file, format!("{FILE}app.eats = 'yes'")).unwrap();
    assert!(service.reload().unwrap_err().to_string().contains(":4:"));
    std::fs::write(&file, format!("{FILE}app.eats = true")).unwrap();
    service.reload().unwrap();
    eventually("the new one works", || service.snapshot().forwards[0].consumed > 0);
    service.stop().unwrap();
    let (last, made) = (service.snapshot(), made.load(Relaxed));
    assert_eq!(
        (last.ports[0].rx.packets, made),
        (last.ports[1].tx.packets + last.forwards[0].consumed, 2)
    );
    assert_eq!(
        [last.dropped("eaten"), 32 * last.counter("bursts")],
        [last.forwards[0].consumed; 2]
    );
}

#[test]
fn a_mode_that_panics_ends_the_service_with_its_message() {
    let mut loader = Loader::default();
    loader.add_mode("own", Role::Forwards, |_: &IgnoredAny, _| {
        Box::new(|_: &mut Burst, _: &mut Context| panic!("oops"))
    });
    let (service, _file) = start(&loader, FILE);
    assert_eq!(service.wait().unwrap_err().to_string(), "worker 0: panicked: oops");
    assert!(service.check_health().is_err());
}

#[test]
fn capturing_allocates_nothing_in_the_poll_loop() {
    use pollmode::capture::Selection;
    use pollmode::{Config, DropReason, Plan, PortConfig, Runtime};

    let mut config = Config::default();
    config.add_port("net_null0,size=5000".parse().unwrap(), PortConfig::default());
    let runtime = Runtime::start(Plan::new(config).unwrap()).unwrap();
    let (port, mut caches, mut burst) = (&runtime.ports()[0], runtime.caches(), Burst::new(32));
    let (mut rx, mut tx, mut capture) = (
        port.rx_queue(0).unwrap(),
        port.tx_queue(0).unwrap(),
        port.capture(&Selection::default()).unwrap(),
    );
    pollmode_testbed::allocations::forbidden(|| {
        for round in 0..200 {
            rx.receive(&mut burst, &mut caches);
            if round % 2 == 0 {
                tx.send(&mut burst, &mut caches);
            }
            tx.discard(&mut burst, &mut caches, DropReason::QueueFull);
        }
    });
    let copies = capture.read();
    assert!(capture.lost() > 0 && copies.iter().all(|copy| copy.bytes.len() == 5000));
    assert_eq!(copies.len() as u64 + capture.lost(), 2 * 200 * 32);
}
