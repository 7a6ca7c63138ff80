//! A NAT for IPv4: TCP, UDP and ICMP, after RFC 4787, RFC 5382 and RFC 5508. Press Enter to list its sessions.
//!
//! ```text
//! nat INSIDE IP/LEN OUTSIDE IP/LEN GATEWAY [workers=1] [sessions=250000] [addresses=1] [gateway_mac=MAC]
//! nat net_af_packet0,iface=lan 10.0.0.1/24 net_af_packet1,iface=wan 192.0.2.2/24 192.0.2.1
//! ```
//!
//! `sessions` is for each worker, and `addresses` counts the public ones from the outside address on.
//!
//! A session is an inside address and port with its public ones, whoever it talks to, and anybody may answer it. Each
//! inside host belongs to one worker, to which the others hand its packets.
#![forbid(unsafe_code)]

mod ports;
mod session;
#[cfg(test)]
mod tests;
mod translate;

use std::error::Error;
use std::io::Write;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use pollmode::ip::{self, Host, Reassembler};
use pollmode::lookup::{FlowTable, IpNet, Ipv4Net};
use pollmode::{App, Burst, Rss, StageHandle, Worker};
use ports::{Endpoint, Ports};
use session::Session;
use translate::{Flow, INSIDE, Next, OUTSIDE, Translator};

const USAGE: &str = "usage: nat INSIDE IP/LEN OUTSIDE IP/LEN GATEWAY [workers=N] [sessions=N] [addresses=N] [gateway_mac=MAC]";

/// One worker's state.
struct Nat {
    host: Host,
    fragments: Reassembler,
    translator: Translator,
    sessions: FlowTable<Endpoint, Session>,
    /// Of each packet of the burst.
    flows: Vec<Option<Flow>>,
}

impl Nat {
    fn handle(&mut self, burst: &mut Burst, worker: &mut Worker) {
        let now = worker.now();
        self.expire(now);
        let Self { host, fragments, translator, sessions, flows } = self;
        host.receive(burst, worker);
        fragments.reassemble(burst, worker);
        flows.clear();
        flows.extend(
            burst.parse().connections().map(|connection| translator.flow(connection?, worker)),
        );
        let keys =
            flows.iter().map(|flow| flow.as_ref().map_or(Endpoint::NONE, |flow| flow.inside));
        let mut found = sessions.lookup(keys, now);
        for (mut packet, flow) in burst.parse().drain().zip(&*flows) {
            match translator.translate(&mut packet, flow.as_ref(), &mut found, worker) {
                Ok(Next::Send(hop)) => host.send(hop, packet.into_mbuf(), worker),
                Ok(Next::Worker(index)) => worker.hand_to(index, packet.into_mbuf()),
                Ok(Next::Local) => host.answer(packet.into_mbuf(), worker),
                Err(refusal) => host.refuse(packet.into_mbuf(), refusal, worker),
            }
        }
    }

    fn expire(&mut self, now: Duration) {
        for (inside, session) in self.sessions.expire(now) {
            self.translator.ports.release(session.public, inside.protocol());
        }
    }

    fn tick(&mut self, worker: &mut Worker) {
        self.host.tick(worker);
        self.fragments.tick(worker);
        self.expire(worker.now());
    }

    fn list(&mut self, worker: &mut Worker) -> Vec<(Endpoint, Session)> {
        self.sessions.iter(worker.now()).map(|(&inside, &session)| (inside, session)).collect()
    }
}

fn app(arguments: &[&str]) -> Result<(App, StageHandle<Nat>), Box<dyn Error>> {
    let [lan, inside, wan, outside, gateway, options @ ..] = arguments else {
        return Err(USAGE.into());
    };
    let (mut workers, mut sessions, mut addresses, mut gateway_mac) = (1, 250_000, 1, None);
    for option in options {
        match option.split_once('=').ok_or(USAGE)? {
            ("workers", count) => workers = count.parse()?,
            ("sessions", count) => sessions = count.parse()?,
            ("addresses", count) => addresses = count.parse()?,
            ("gateway_mac", mac) => gateway_mac = Some(mac.parse()?),
            _ => return Err(USAGE.into()),
        }
    }
    let (inside, outside): (Ipv4Net, Ipv4Net) = (inside.parse()?, outside.parse()?);
    if inside.contains(&outside) || outside.contains(&inside) {
        return Err("the inside and the outside network overlap".into());
    }
    let public: Vec<Ipv4Addr> =
        outside.hosts().skip_while(|&host| host < outside.addr()).take(addresses).collect();
    if !(1..=256).contains(&addresses) || public.len() < addresses {
        return Err("give 1 to 256 addresses, which the outside network must hold".into());
    }

    let mut app = App::new();
    assert_eq!([app.port(lan)?, app.port(wan)?], [INSIDE, OUTSIDE]);
    // No hash knows which worker a host belongs to, so the device's own way is as good as any.
    app.port_config(INSIDE).rss = Rss::Any;
    let (mut host, fragments) = (Host::new(&mut app), Reassembler::new(&mut app));
    host.add_address(INSIDE, inside.into());
    for &address in &public {
        host.add_address(OUTSIDE, IpNet::new(address.into(), outside.prefix_len())?);
    }
    let gateway = match gateway_mac {
        Some(mac) => host.add_neighbour(gateway.parse()?, mac)?,
        None => host.next_hop(gateway.parse()?)?,
    };
    let [inside, outside] =
        [inside, outside].map(|net| net.network().to_bits()..=net.broadcast().to_bits());
    let translator =
        Translator { inside, outside, gateway, ports: Arc::new(Ports::new(public[0], addresses)) };
    let state = move |_| {
        let sessions = FlowTable::new(sessions, session::TIMEOUT)?;
        let (host, fragments, translator) = (host.clone(), fragments.clone(), translator.clone());
        Ok::<_, Box<dyn Error>>(Nat {
            host,
            fragments,
            translator,
            sessions,
            flows: Vec::with_capacity(512),
        })
    };
    let stage =
        app.try_stage_with(state, Nat::handle).workers(workers).every(ip::TICK, Nat::tick).handle();
    Ok((app, stage))
}

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let (mut app, stage) = app(&arguments.iter().map(String::as_str).collect::<Vec<_>>())?;
    app.serve_control("nat");
    let service = app.start()?;
    std::thread::spawn(move || -> Option<()> {
        for _ in std::io::stdin().lines().map_while(Result::ok) {
            let (sessions, mut out) =
                (stage.ask(Nat::list).wait().ok()?.concat(), std::io::stdout().lock());
            for (inside, session) in &sessions {
                writeln!(out, "{inside} is {}", session.public).ok()?;
            }
            writeln!(out, "{} sessions", sessions.len()).ok()?;
        }
        None
    });
    Ok(service.wait()?)
}
