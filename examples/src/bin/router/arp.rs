//! The slow stage: it answers ARP, asks for next hops, and holds their packets meanwhile.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use pollmode::header::{Arp, Frame};
use pollmode::{Burst, Mbuf, PortId, Table, Worker};

use crate::Neighbours;
use crate::routes::{Hop, Routes};

pub const RETRY: Duration = Duration::from_secs(1);
pub const MOST_WAITING: usize = 1024;
const ATTEMPTS: u8 = 3;

pub struct Resolver {
    routes: Arc<Routes>,
    known: Neighbours,
    published: Table<Neighbours>,
    sought: BTreeMap<Ipv4Addr, Search>,
    waiting: usize,
}

struct Search {
    hop: Hop,
    attempts: u8,
    packets: Vec<Mbuf>,
}

impl Resolver {
    pub fn new(routes: Arc<Routes>, known: Neighbours, published: Table<Neighbours>) -> Self {
        Self { routes, known, published, sought: BTreeMap::new(), waiting: 0 }
    }

    pub fn handle(&mut self, burst: &mut Burst, worker: &mut Worker) {
        for mut packet in burst.drain() {
            let input = packet.user() as PortId;
            let Ok(headers) = packet.parse() else { continue };
            if let Some(arp) = headers.arp() {
                self.hear(arp, input, worker);
            } else if let Some(hop) =
                headers.ipv4().and_then(|ip| self.routes.find(ip.destination.into()).ok())
            {
                self.deliver(packet, hop, worker);
            }
        }
    }

    pub fn retry(&mut self, worker: &mut Worker) {
        self.sought.retain(|_, search| {
            if search.attempts < ATTEMPTS {
                search.ask(&self.routes, worker);
                return true;
            }
            self.waiting -= search.packets.len();
            search.packets.drain(..).for_each(|packet| worker.discard(packet, "unreachable"));
            false
        });
    }

    fn hear(&mut self, arp: &Arp, port: PortId, worker: &mut Worker) {
        let (own, sender) = (self.routes.own[port], Ipv4Addr::from(arp.sender_ip));
        let is_for_us = arp.target_ip == own.addr().octets();
        if is_for_us && arp.operation.get() == Arp::REQUEST {
            worker.send_frame(port, &Frame::arp_reply(arp, worker.mac(port)));
        }
        if !own.contains(&sender) || !(is_for_us || self.known.contains_key(&sender)) {
            return;
        }
        if self.known.insert(sender, arp.sender_mac) != Some(arp.sender_mac) {
            self.published.publish(self.known.clone());
        }
        for packet in self.sought.remove(&sender).into_iter().flat_map(|search| search.packets) {
            self.waiting -= 1;
            crate::send(worker, port, arp.sender_mac, packet);
        }
    }

    fn deliver(&mut self, packet: Mbuf, hop: Hop, worker: &mut Worker) {
        if let Some(&mac) = self.known.get(&hop.address) {
            return crate::send(worker, hop.port, mac, packet);
        } else if self.waiting == MOST_WAITING {
            return worker.discard(packet, "too_many_waiting");
        }
        let search = self.sought.entry(hop.address).or_insert(Search {
            hop,
            attempts: 0,
            packets: Vec::new(),
        });
        search.packets.push(packet);
        self.waiting += 1;
        if search.attempts == 0 {
            search.ask(&self.routes, worker);
        }
    }
}

impl Search {
    fn ask(&mut self, routes: &Routes, worker: &mut Worker) {
        let Hop { port, address } = self.hop;
        worker.send_frame(
            port,
            &Frame::arp_request(worker.mac(port), routes.own[port].addr(), address),
        );
        self.attempts += 1;
    }
}
