//! A stateful firewall: from outside, only answers come in.
//!
//! ```text
//! firewall INSIDE OUTSIDE [WORKERS]
//! ```
//!
//! Symmetric RSS gives both directions of a connection to the same worker, so each keeps a table of its own
//! and none shares anything. ICMP errors belong to no connection here, so path MTU discovery does not work through it.
#![forbid(unsafe_code)]

use std::time::Duration;

use pollmode::header::{FlowKey, Icmp};
use pollmode::lookup::FlowTable;
use pollmode::{App, Burst, PortId, Rss, RssConfig, RssFields, Worker};

const MOST_CONNECTIONS: usize = 50_000;
const TIMEOUT: Duration = Duration::from_mins(2);
const INSIDE: PortId = 0;
const OUTSIDE: PortId = 1;

/// As seen from inside.
type Connections = FlowTable<FlowKey, ()>;

fn filter(connections: &mut Connections, burst: &mut Burst, worker: &mut Worker) {
    let is_outbound = worker.input() == INSIDE;
    let output = if is_outbound { OUTSIDE } else { INSIDE };
    let from_inside = |key: &FlowKey| if is_outbound { *key } else { key.reversed() };
    let mut found = connections.lookup(burst.parse().keys().iter().map(from_inside), worker.now());
    worker.dispatch(burst, |packet, _| {
        let (position, key) = (packet.position(), packet.key());
        let headers = packet.headers().or(Err("malformed"))?;
        let finds_neighbours =
            |icmp: &Icmp| headers.ipv6().is_some() && matches!(icmp.kind, 135 | 136);
        if headers.arp().is_some() || headers.icmp().is_some_and(finds_neighbours) {
            return Ok(output);
        }
        // These are hashed without their ports, and so reach another worker than their connection.
        if headers.is_fragment() {
            return Err("fragment");
        }
        key.version().ok_or("not_ip")?;
        if is_outbound {
            found.get_or_insert(position, ())?;
        } else {
            found.get_mut(position).ok_or("unsolicited")?;
        }
        Ok(output)
    });
    expire(connections, worker);
}

fn expire(connections: &mut Connections, worker: &mut Worker) {
    let expired = connections.expire(worker.now()).count();
    worker.count("expired", expired as u64);
}

fn app(inside: &str, outside: &str, workers: usize) -> pollmode::Result<App> {
    let mut app = App::new();
    let mut rss = RssConfig::new(RssFields::all());
    rss.symmetric = true;
    for port in [app.port(inside)?, app.port(outside)?] {
        app.port_config(port).rss = Rss::Toeplitz(rss.clone());
    }
    let connections = |_| Connections::new(MOST_CONNECTIONS, TIMEOUT).expect("a few MiB are free");
    app.stage_with(connections, filter).workers(workers).every(Duration::from_secs(1), expire);
    Ok(app)
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut app = match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [inside, outside] => app(inside, outside, 2)?,
        [inside, outside, workers] => app(inside, outside, workers.parse()?)?,
        _ => return Err("usage: firewall INSIDE OUTSIDE [WORKERS]".into()),
    };
    app.serve_control("firewall");
    Ok(app.start()?.wait()?)
}

#[test]
fn every_answer_finds_its_worker_until_the_connection_expires()
-> Result<(), Box<dyn std::error::Error>> {
    use pollmode::header::Frame;
    use pollmode::testkit::Bench;

    let mut bench = Bench::new(app("net_null0", "net_null1", 4)?)?;
    let server = "198.51.100.7:53".parse()?;
    let clients = || (5000..5100).map(|port| ([192, 0, 2, 1], port).into());
    let answers_let_in = |bench: &mut Bench| {
        for client in clients() {
            bench.feed(1, Frame::udp(server, client, b"answer"));
        }
        bench.run().sent(0).len()
    };

    assert_eq!(answers_let_in(&mut bench), 0);
    for client in clients() {
        bench.feed(0, Frame::udp(client, server, b"query"));
    }
    assert_eq!(answers_let_in(bench.run()), 100);
    assert_eq!(answers_let_in(bench.advance(TIMEOUT)), 0);

    let stats = bench.snapshot();
    assert_eq!((stats.dropped("unsolicited"), stats.counter("expired")), (200, 100));
    assert!(stats.ports[0].rx_queues.iter().all(|queue| queue.packets > 0));
    Ok(())
}
