//! A UDP load balancer inside a tokio service. It bridges its two ports, and answers for one address on them.
//!
//! ```text
//! balancer CLIENT_DEVICE SERVER_DEVICE IP:PORT BACKEND_IP:PORT...
//! ```
//!
//! A task has the workers probe each back end, hears of the answers, and publishes which are healthy.
#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use pollmode::channel::{Receiver, Sender};
use pollmode::header::{Arp, FlowKey, Frame, MacAddr, protocol::UDP};
use pollmode::{App, Burst, PortId, Table, Worker, lookup::FlowTable};
use tokio::time::{Instant, interval};

const PROBE_PERIOD: Duration = Duration::from_millis(200);
const DEAD_AFTER: Duration = Duration::from_secs(1);
const PROBE_PORT: u16 = 61000;
const CLIENTS: PortId = 0;
const SERVERS: PortId = 1;

type Backend = (SocketAddr, MacAddr);
type Result<T, E = Box<dyn std::error::Error>> = std::result::Result<T, E>;

struct Balancer {
    address: SocketAddr,
    backends: Vec<SocketAddr>,
    healthy: Table<Vec<Backend>>,
    answers: Sender<Backend>,
    clients: FlowTable<FlowKey, Backend>,
}

impl Balancer {
    fn translate(&mut self, burst: &mut Burst, worker: &mut Worker) {
        let (input, address, healthy) = (worker.input(), self.address, self.healthy.get());
        let output = if input == CLIENTS { SERVERS } else { CLIENTS };
        let mut clients = self.clients.lookup(burst.parse().keys().iter().copied(), worker.now());
        worker.dispatch(burst, |packet, worker| {
            let (at, flow) = (packet.position(), packet.key().five_tuple());
            let mut headers = packet.headers().or(Err("malformed"))?;
            let arp = headers.arp().filter(|arp| arp.operation.get() == Arp::REQUEST);
            if let Some(request) = arp.filter(|arp| address.ip() == IpAddr::from(arp.target_ip)) {
                worker.send_frame(input, &Frame::arp_reply(request, worker.mac(input)));
                return Err("arp_answered");
            }
            let Some(flow) = flow.filter(|flow| flow.protocol == UDP) else { return Ok(output) };
            let from_backend = || self.backends.iter().any(|each| each.ip() == flow.source.ip());
            // Only the first fragment has the ports, so the others could not be sent the same way.
            if headers.is_fragment() && (flow.destination.ip() == address.ip() || from_backend()) {
                return Err("fragment");
            }
            if headers.udp().is_none() {
                return Ok(output);
            }
            if input == CLIENTS && flow.destination == address {
                let known = clients.get_mut(at).copied().filter(|known| healthy.contains(known));
                let chosen = known.or_else(|| choose(healthy, flow.source));
                let (backend, mac) = chosen.ok_or("no_backend")?;
                if known.is_none() && clients.insert(at, (backend, mac)).is_err() {
                    worker.count("not_remembered", 1);
                }
                headers.set_destination(backend).then_some(()).ok_or("other_ip_version")?;
                headers.ethernet_mut().destination = mac;
            } else if input == SERVERS && self.backends.contains(&flow.source) {
                if flow.destination == (address.ip(), PROBE_PORT).into() {
                    // If the task is behind, the channel counts that.
                    let _ = self.answers.try_send((flow.source, headers.ethernet().source));
                    return Err("probe_answer");
                }
                headers.set_source(address).then_some(()).ok_or("other_ip_version")?;
            }
            Ok(output)
        });
    }
}

/// Rendezvous hashing: a client that a full table could not remember still gets the same back end.
fn choose(healthy: &[Backend], client: SocketAddr) -> Option<Backend> {
    let hasher = BuildHasherDefault::<DefaultHasher>::new();
    healthy.iter().copied().max_by_key(|(backend, _)| hasher.hash_one((client, backend)))
}

/// The task's ends of what it shares with the workers.
struct Checker {
    healthy: Table<Vec<Backend>>,
    probes: Sender<SocketAddr>,
    answers: Receiver<Backend>,
}

impl Checker {
    async fn run(self, backends: &[SocketAddr]) {
        let (mut ticks, mut heard, mut healthy) =
            (interval(PROBE_PERIOD), BTreeMap::new(), Vec::new());
        loop {
            tokio::select! {
                Some(backend) = self.answers.receive() => drop(heard.insert(backend, Instant::now())),
                _ = ticks.tick() => for &backend in backends {
                    let _ = self.probes.send(backend).await;
                },
            }
            heard.retain(|_, when| when.elapsed() < DEAD_AFTER);
            if !heard.keys().eq(&healthy) {
                healthy = heard.keys().copied().collect();
                self.healthy.publish(healthy.clone());
                println!("{} of {} back ends are healthy", healthy.len(), backends.len());
            }
        }
    }
}

fn app(devices: [&str; 2], address: SocketAddr, backends: &[SocketAddr]) -> Result<(App, Checker)> {
    let (mut app, backends, healthy) = (App::new(), backends.to_vec(), Table::default());
    devices.iter().try_for_each(|device| app.port(device).map(drop))?;
    let (probes, to_probe) = app.channel("probes", 64);
    let (answered, answers) = app.channel("answers", 64);
    let checker = Checker { healthy: healthy.clone(), probes, answers };
    let balancer = move |_| Balancer {
        address,
        backends: backends.clone(),
        healthy: healthy.clone(),
        answers: answered.clone(),
        clients: FlowTable::new(100_000, Duration::from_mins(1)).expect("a few MiB are free"),
    };
    let stage = app.stage_with(balancer, Balancer::translate).workers(2);
    stage.on_message(to_probe, move |_, backend, worker| {
        // Broadcast, so that the answer tells the back end's Ethernet address.
        let probe = Frame::udp((address.ip(), PROBE_PORT).into(), backend, b"health");
        worker.send_frame(SERVERS, &probe.between(worker.mac(SERVERS), MacAddr::BROADCAST));
    });
    Ok((app, checker))
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let [clients, servers, address, backends @ ..] =
        &std::env::args().skip(1).collect::<Vec<_>>()[..]
    else {
        return Err("usage: balancer CLIENT_DEVICE SERVER_DEVICE IP:PORT BACKEND_IP:PORT...".into());
    };
    let backends = backends.iter().map(|backend| backend.parse()).collect::<Result<Vec<_>, _>>()?;
    let (mut app, checker) = app([clients, servers], address.parse()?, &backends)?;
    app.serve_control("balancer");
    let service = app.start()?;
    tokio::select! {
        () = checker.run(&backends) => {}
        interruption = tokio::signal::ctrl_c() => interruption?,
        _ = service.stopped() => {}
    }
    service.request_stop();
    Ok(service.stopped().await?)
}

#[test]
fn a_client_reaches_the_back_end_that_answered_its_probe_and_stays_while_that_lives() -> Result<()>
{
    let (address, backend, client) =
        ("192.0.2.9:53".parse()?, "192.0.2.2:5353".parse()?, "192.0.2.1:7".parse()?);
    let (app, checker) = app(["net_null0", "net_null1"], address, &[backend])?;
    let mut bench = pollmode::testkit::Bench::new(app)?;
    bench.feed(CLIENTS, Frame::udp(client, address, b"early")).run();
    assert_eq!(bench.snapshot().dropped("no_backend"), 1);

    checker.probes.try_send(backend).or(Err("full"))?;
    let probe = bench.run().sent(SERVERS)[0].headers().five_tuple().ok_or("not IP")?;
    bench.feed(SERVERS, Frame::udp(probe.destination, probe.source, b"fine")).run();
    checker.healthy.publish(checker.answers.try_receive().into_iter().collect());

    let query = Frame::udp(client, address, b"query");
    let sent = Frame::udp(client, backend, b"query").between(Frame::SOURCE, Frame::SOURCE);
    bench.feed(CLIENTS, query).feed(SERVERS, Frame::udp(backend, client, b"answer")).run();
    assert_eq!(bench.sent(SERVERS), [sent]);
    assert_eq!(bench.sent(CLIENTS), [Frame::udp(address, client, b"answer")]);
    let more = (5000..6000).map(|port| ((backend.ip(), port).into(), Frame::SOURCE));
    checker.healthy.publish(more.collect());
    assert_eq!(bench.feed(CLIENTS, query).run().sent(SERVERS), [sent]);
    checker.healthy.publish(vec![("192.0.2.3:53".parse()?, Frame::SOURCE)]);
    let moved = Frame::udp(client, "192.0.2.3:53".parse()?, b"query");
    let moved = moved.between(Frame::SOURCE, Frame::SOURCE);
    assert_eq!(bench.feed(CLIENTS, query).run().sent(SERVERS), [moved]);
    Ok(())
}
