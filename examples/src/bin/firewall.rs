//! A stateful firewall: from outside, only answers come in.
//!
//! ```text
//! firewall INSIDE OUTSIDE [WORKERS]
//! ```
//!
//! Symmetric RSS gives both directions of a connection to the same worker, so each keeps a table of its own
//! and none shares anything. ICMP errors belong to no connection here, so path MTU discovery does not work through it.
#![forbid(unsafe_code)]

use std::collections::HashMap;
use std::time::Duration;

use pollmode::header::{FiveTuple, Icmp};
use pollmode::{App, Burst, Mbuf, PortId, Rss, RssConfig, RssFields, Worker};

const MOST_CONNECTIONS: usize = 50_000;
const TIMEOUT: Duration = Duration::from_mins(2);

struct Firewall {
    inside: PortId,
    /// As seen from inside, with when each was last used.
    connections: HashMap<FiveTuple, Duration>,
}

impl Firewall {
    fn filter(&mut self, burst: &mut Burst, worker: &mut Worker) {
        let (is_outbound, now) = (worker.input() == self.inside, worker.now());
        worker.filter(burst, |packet, _| self.admit(packet, is_outbound, now));
    }

    fn admit(
        &mut self,
        packet: &mut Mbuf,
        is_outbound: bool,
        now: Duration,
    ) -> Result<(), &'static str> {
        let headers = packet.parse().or(Err("malformed"))?;
        let finds_neighbours =
            |icmp: &Icmp| headers.ipv6().is_some() && matches!(icmp.kind, 135 | 136);
        if headers.arp().is_some() || headers.icmp().is_some_and(finds_neighbours) {
            return Ok(());
        }
        // These are hashed without their ports, and so reach another worker than their connection.
        if headers.is_fragment() {
            return Err("fragment");
        }
        let flow = headers.five_tuple().ok_or("not_ip")?;
        let is_full = self.connections.len() >= MOST_CONNECTIONS;
        match self.connections.get_mut(&if is_outbound { flow } else { flow.reversed() }) {
            Some(used) => *used = now,
            None if !is_outbound => return Err("unsolicited"),
            None if is_full => return Err("table_full"),
            None => drop(self.connections.insert(flow, now)),
        }
        Ok(())
    }

    fn expire(&mut self, worker: &mut Worker) {
        let (now, before) = (worker.now(), self.connections.len());
        self.connections.retain(|_, used| now < *used + TIMEOUT);
        worker.count("expired", (before - self.connections.len()) as u64);
    }
}

fn app(inside: &str, outside: &str, workers: usize) -> pollmode::Result<App> {
    let mut app = App::new();
    let (inside, outside) = (app.port(inside)?, app.port(outside)?);
    app.connect(inside, outside);
    let mut rss = RssConfig::new(RssFields::all());
    rss.symmetric = true;
    for port in [inside, outside] {
        app.port_config(port).rss = Rss::Toeplitz(rss.clone());
    }
    let firewall =
        move |_| Firewall { inside, connections: HashMap::with_capacity(2 * MOST_CONNECTIONS) };
    app.stage_with(firewall, Firewall::filter)
        .workers(workers)
        .every(Duration::from_secs(10), Firewall::expire);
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
