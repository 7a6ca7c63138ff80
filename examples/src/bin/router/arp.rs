//! The slow stage: it answers ARP, asks for next hops, and holds their packets meanwhile.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use pollmode::header::{Arp, Frame, MacAddr};
use pollmode::lookup::IpNet;
use pollmode::{Burst, Mbuf, PortId, Table, Worker};

use crate::routes::{Hop, Routes};

pub const RETRY: Duration = Duration::from_secs(1);
pub const MOST_WAITING: usize = 1024;
const ATTEMPTS: u8 = 3;

pub struct Resolver {
    routes: Routes,
    published: Table<Vec<Hop>>,
    /// How often each address was asked for, and the packets that wait for it.
    sought: BTreeMap<(PortId, Ipv4Addr), (u8, Vec<Mbuf>)>,
    waiting: usize,
}

impl Resolver {
    pub fn new(routes: Routes, published: Table<Vec<Hop>>) -> Self {
        Self { routes, published, sought: BTreeMap::new(), waiting: 0 }
    }

    pub fn handle(&mut self, burst: &mut Burst, worker: &mut Worker) {
        for mut packet in burst.drain() {
            let input = packet.user() as PortId;
            let Ok(headers) = packet.parse() else { continue };
            if let Some(arp) = headers.arp() {
                self.hear(arp, input, worker);
            } else if let Some(flow) = headers.five_tuple() {
                self.deliver(packet, flow.destination.ip(), worker);
            }
        }
    }

    pub fn retry(&mut self, worker: &mut Worker) {
        self.sought.retain(|&(port, address), (attempts, packets)| {
            if *attempts < ATTEMPTS {
                *attempts += 1;
                ask(&self.routes, port, address, worker);
                return true;
            }
            self.waiting -= packets.len();
            packets.drain(..).for_each(|packet| worker.discard(packet, "unreachable"));
            false
        });
    }

    fn hear(&mut self, arp: &Arp, port: PortId, worker: &mut Worker) {
        let (sender, target) = (Ipv4Addr::from(arp.sender_ip), IpAddr::from(arp.target_ip));
        let is_for_us = self.routes.own.iter().any(|&(on, own)| on == port && own.addr() == target);
        if is_for_us && arp.operation.get() == Arp::REQUEST {
            worker.send_frame(port, &Frame::arp_reply(arp, worker.mac(port)));
        }
        let is_wanted = is_for_us || self.routes.places.contains_key(&sender.into());
        if !is_wanted || self.routes.port_of(sender.into()) != Some(port) {
            return;
        }
        if self.routes.learn(sender.into(), arp.sender_mac) == Some(true) {
            self.published.publish(self.routes.hops.clone());
        }
        for packet in self.sought.remove(&(port, sender)).unwrap_or_default().1 {
            self.waiting -= 1;
            send(worker, port, arp.sender_mac, packet);
        }
    }

    fn deliver(&mut self, packet: Mbuf, destination: IpAddr, worker: &mut Worker) {
        let (port, address) = match (self.routes.find(destination), destination) {
            (Some(Hop::Neighbour(port, mac)), _) => return send(worker, port, mac, packet),
            _ if self.waiting == MOST_WAITING => return worker.discard(packet, "too_many_waiting"),
            (Some(Hop::Via(port, IpAddr::V4(address))), _)
            | (Some(Hop::Connected(port)), IpAddr::V4(address)) => (port, address),
            _ => return worker.discard(packet, "no_neighbour"),
        };
        let (_, packets) = self.sought.entry((port, address)).or_insert_with(|| {
            ask(&self.routes, port, address, worker);
            (1, Vec::new())
        });
        packets.push(packet);
        self.waiting += 1;
    }
}

/// The address that `port` has on the network of `neighbour`.
fn own_address(routes: &Routes, port: PortId, neighbour: Ipv4Addr) -> Option<Ipv4Addr> {
    routes.own.iter().find_map(|&(on, own)| match own {
        IpNet::V4(own) if on == port && own.contains(&neighbour) => Some(own.addr()),
        _ => None,
    })
}

fn ask(routes: &Routes, port: PortId, address: Ipv4Addr, worker: &mut Worker) {
    if let Some(own) = own_address(routes, port, address) {
        worker.send_frame(port, &Frame::arp_request(worker.mac(port), own, address));
    }
}

fn send(worker: &mut Worker, port: PortId, to: MacAddr, mut packet: Mbuf) {
    if let Ok(mut headers) = packet.parse() {
        headers.ethernet_mut().set_addresses(worker.mac(port), to);
    }
    worker.send(port, packet);
}
