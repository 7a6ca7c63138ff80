//! An app's ports as the interfaces of one IP host.

use std::net::IpAddr;

use super::addresses::Addresses;
use super::errors::ErrorLimits;
use super::{NeighbourAction, Neighbours, Refusal};
use crate::header::{
    Ethernet, FlowKey, Frame, Header, IcmpError, Layout, MacAddr, NeighbourMessage, ParsedPacket,
    is_unicast, protocol,
};
use crate::limits::MAX_NEIGHBOURS;
use crate::lookup::IpNet;
use crate::{App, Burst, Error, MAX_BURST, Mbuf, PortId, Result, Worker};

const ODD_IPV4: u8 = 1;
const ODD_IPV6: u8 = 2;
/// By an address's first byte, the versions in which it may be no single host's.
const ODD_FIRST_BYTES: [u8; 256] = {
    let (mut table, mut byte) = ([0; 256], 224);
    while byte < 255 {
        (table[byte], byte) = (ODD_IPV4, byte + 1);
    }
    (table[0], table[127], table[255]) = (ODD_IPV4 | ODD_IPV6, ODD_IPV4, ODD_IPV4 | ODD_IPV6);
    table
};

/// Where [`Host::send`] sends a packet: a port, and a gateway there unless the destination itself is on that link.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct NextHop {
    port: u32,
    /// The gateway's place among the neighbours.
    place: u32,
}

impl NextHop {
    const NO_GATEWAY: u32 = u32::MAX;

    /// Straight to each packet's destination, on `port`.
    pub const fn on_link(port: PortId) -> Self {
        Self { port: port as u32, place: Self::NO_GATEWAY }
    }

    /// Its port.
    #[inline(always)]
    pub const fn port(self) -> PortId {
        self.port as PortId
    }
}

/// The addresses of an app's ports, with ARP, neighbour discovery, ICMP and fragmenting. [The module](super) has an example.
///
/// Set one up, give each worker a clone, and have a timer call [`tick`](Self::tick). Each clone has its own
/// [`Neighbours`], and passes on to the other workers of its stage what they should hear. Its ports are untagged.
pub struct Host {
    own: Addresses,
    neighbours: Neighbours,
    errors: ErrorLimits,
    reports_unreachable: bool,
    /// These two hold packets only for the length of a call.
    kept: Burst,
    fragments: Burst,
}

impl Host {
    /// A host with no addresses. It makes room in the pools of `app` for the packets that wait for neighbours.
    pub fn new(app: &mut App) -> Self {
        app.reserved_per_worker += Neighbours::MAX_WAITING as u32;
        Self {
            own: Addresses::default(),
            neighbours: Neighbours::new(),
            errors: ErrorLimits::new(),
            reports_unreachable: false,
            kept: Burst::new(MAX_BURST),
            fragments: Burst::new(MAX_BURST),
        }
    }

    /// Gives `port` an address, with the length of its network's prefix. A port can have several.
    pub fn add_address(&mut self, port: PortId, address: IpNet) {
        self.own.0.push((port, address));
    }

    /// Whether `address` is one of its own.
    pub fn is_own(&self, address: IpAddr) -> bool {
        self.own.contains(address)
    }

    /// The way through `gateway`, on the port with the narrowest network that holds it. Call it before cloning.
    pub fn next_hop(&mut self, gateway: IpAddr) -> Result<NextHop> {
        self.pin(gateway, None)
    }

    /// Likewise for a neighbour with a fixed Ethernet address, which is never asked for.
    pub fn add_neighbour(&mut self, address: IpAddr, mac: MacAddr) -> Result<NextHop> {
        self.pin(address, Some(mac))
    }

    fn pin(&mut self, address: IpAddr, mac: Option<MacAddr>) -> Result<NextHop> {
        let port = self.own.port_of(address)?;
        let full = || {
            Error::config(format!("a host can have {MAX_NEIGHBOURS} neighbours"))
                .with_remedy("name fewer")
        };
        Ok(NextHop {
            port: port as u32,
            place: self.neighbours.pin(port, address, mac).ok_or_else(full)?,
        })
    }

    /// Has it tell the sender of a packet whose next hop does not answer. The error quotes the packet as it was given to
    /// [`send`](Self::send), so this is for an app that neither translates nor encapsulates.
    pub fn report_unreachable(&mut self) {
        self.reports_unreachable = true;
    }

    /// Answers and learns from ARP and neighbour discovery, and leaves in `burst` only sound IP packets that were sent to the
    /// port's Ethernet address. Call it first for each burst.
    ///
    /// The others are discarded as `malformed`, `tagged`, `not_ip`, `not_for_us`, `bad_checksum`, `bad_source` or `bad_destination`.
    #[inline]
    pub fn receive(&mut self, burst: &mut Burst, worker: &mut Worker) {
        let (own, (packets, parsed)) = (worker.mac(worker.input()), burst.parse().view());
        let is_plain = |(row, (packet, key)): (usize, (&Mbuf, &FlowKey))| {
            let odd = |first: u8| ODD_FIRST_BYTES[usize::from(first)];
            let odd = odd(key.source[0]) | odd(key.destination[0]);
            let is_odd = if key.family == FlowKey::IPV4 {
                odd & ODD_IPV4 != 0
            } else {
                odd & ODD_IPV6 != 0 || key.protocol == protocol::ICMPV6
            };
            parsed.layout(row).is_sound_untagged_ip()
                && !is_odd
                && packet.data().first_chunk() == Some(&own.0)
        };
        if !packets.iter().zip(parsed.keys()).enumerate().all(is_plain) {
            self.sort_out(burst, worker);
        }
    }

    #[inline(never)]
    fn sort_out(&mut self, burst: &mut Burst, worker: &mut Worker) {
        for mut packet in burst.parse().drain() {
            let message =
                packet.vlan().is_none().then(|| NeighbourMessage::parse(packet.data())).flatten();
            match message.ok_or_else(|| check(&mut packet, worker)) {
                Ok(message) => self.hear(&message, &packet, worker),
                Err(Ok(())) => {
                    let pushed = self.kept.push(packet.into_mbuf());
                    debug_assert!(pushed.is_ok(), "no burst is longer");
                }
                Err(Err(reason)) => worker.discard(packet.into_mbuf(), reason),
            }
        }
        burst.take_from(&mut self.kept, MAX_BURST);
    }

    fn hear(&mut self, message: &NeighbourMessage, packet: &Mbuf, worker: &mut Worker) {
        let port = worker.input();
        let is_for_us = self.own.of(port).any(|own| Some(own.addr()) == message.asks_for);
        if !worker.is_handed() {
            worker.count("neighbour_messages", 1);
            if let Some(reply) = message.reply(worker.mac(port), true).filter(|_| is_for_us) {
                worker.send_frame(port, &reply);
            }
            // The answer to one worker's request may arrive on any.
            let is_news =
                is_for_us || message.asks_for.is_none_or(|address| address == message.address);
            let own = worker.index();
            for other in (0..worker.workers()).filter(|&other| is_news && other != own) {
                worker.copy(packet).into_iter().for_each(|copy| worker.hand_to(other, copy));
            }
        }
        let may_add = is_for_us
            && self.own.is_on_link(port, message.address)
            && !self.own.contains(message.address);
        self.with_neighbours(worker, |neighbours, now, act| {
            neighbours.hear(port, message, may_add, now, act);
        });
    }

    /// Sends an IP packet, from the Ethernet address of the hop's port. It waits if its neighbour has yet to answer, and is
    /// discarded as `unreachable` if that never does, or as `too_many_waiting`.
    ///
    /// If it is too long for the port, IPv4 is fragmented where it allows that, and IPv6 if it is from this host. Any other is
    /// discarded as `too_big`: [`take_hop_within`](crate::header::Headers::take_hop_within) tells its sender beforehand.
    #[inline(always)]
    pub fn send(&mut self, hop: NextHop, mut packet: Mbuf, worker: &mut Worker) {
        let port = hop.port();
        let known = match hop.place {
            NextHop::NO_GATEWAY => self.find_destination(port, &packet),
            place => self.neighbours.find_at(place),
        };
        match known {
            Some(mac) if packet.len() <= usize::from(worker.mtu(port)) + Ethernet::LEN => {
                address(&mut packet, worker.mac(port), mac);
                worker.send(port, packet);
            }
            Some(mac) => transmit(&self.own, &mut self.fragments, (port, mac), packet, worker),
            None => self.hold(hop, packet, worker),
        }
    }

    #[inline(never)]
    fn find_destination(&mut self, port: PortId, packet: &Mbuf) -> Option<MacAddr> {
        self.neighbours.find(port, destination_of(packet)?)
    }

    #[cold]
    fn hold(&mut self, hop: NextHop, packet: Mbuf, worker: &mut Worker) {
        let address = self.neighbours.address_at(hop.place).or_else(|| destination_of(&packet));
        let Some(address) = address
            .filter(|&it| is_unicast(it) && !self.own.is_broadcast(it) && !self.own.contains(it))
        else {
            return worker.discard(packet, "no_neighbour");
        };
        let input = worker.input();
        self.with_neighbours(worker, |neighbours, now, act| {
            neighbours.hold((hop.port(), address), (input, packet), now, act);
        });
    }

    /// Discards a packet of the current burst. If there is an [`IcmpError`] for its sender, and the RFCs
    /// [allow](Frame::icmp_error) one, that goes back the way it came. So refuse a packet before changing it.
    ///
    /// The error is from the input's address, or if that port has none, as on a bridge, from the packet's destination. A worker sends
    /// up to 1,000 a second, 50 at once, and as many again for [`TooBig`](IcmpError::TooBig). It counts `icmp_errors` and `icmp_errors_withheld`.
    #[inline(never)]
    pub fn refuse(&mut self, packet: Mbuf, refusal: impl Into<Refusal>, worker: &mut Worker) {
        self.errors.refuse(&self.own, worker.input(), packet, refusal.into(), worker);
    }

    /// Deals with a packet for this host that the app has no use for. It answers a ping, refuses UDP as
    /// [`PortUnreachable`](IcmpError::PortUnreachable), and discards all else. Both of those count as `local`.
    #[inline(never)]
    pub fn answer(&mut self, mut packet: Mbuf, worker: &mut Worker) {
        let Ok(mut headers) = packet.parse() else { return worker.discard(packet, "malformed") };
        let is_ours =
            headers.five_tuple().is_some_and(|flow| self.own.contains(flow.destination.ip()));
        let asker = headers.ethernet().source;
        if is_ours && !asker.is_multicast() && headers.answer_echo() {
            transmit(&self.own, &mut self.fragments, (worker.input(), asker), packet, worker);
        } else if is_ours && headers.udp().is_some() {
            self.refuse(packet, Refusal::new("local", IcmpError::PortUnreachable), worker);
        } else {
            worker.discard(packet, "local");
        }
    }

    /// Repeats requests for neighbours, and ages them. Call it every [`TICK`](super::TICK).
    pub fn tick(&mut self, worker: &mut Worker) {
        self.with_neighbours(worker, |neighbours, now, act| neighbours.tick(now, act));
    }

    /// Gives `call` the neighbours, the time, and the means to do what they need done.
    fn with_neighbours(
        &mut self,
        worker: &mut Worker,
        call: impl FnOnce(&mut Neighbours, std::time::Duration, &mut dyn FnMut(NeighbourAction)),
    ) {
        let Self { own, neighbours, errors, reports_unreachable, fragments, .. } = self;
        call(neighbours, worker.now(), &mut |action| match action {
            NeighbourAction::Ask(port, address, known) => {
                let from = own.source_for(port, address).map(|source| (worker.mac(port), source));
                if let Some(request) =
                    from.and_then(|from| Frame::neighbour_request(from, address, known))
                {
                    worker.send_frame(port, &request);
                }
            }
            NeighbourAction::Send(port, mac, packet) => {
                transmit(own, fragments, (port, mac), packet, worker);
            }
            NeighbourAction::Unreachable(input, packet) if *reports_unreachable => {
                errors.refuse(own, input, packet, IcmpError::HostUnreachable.into(), worker);
            }
            NeighbourAction::Unreachable(_, packet) => {
                worker.discard(packet, IcmpError::HostUnreachable.name());
            }
            NeighbourAction::Overflow(packet) => worker.discard(packet, "too_many_waiting"),
        });
    }
}

fn check(packet: &mut ParsedPacket<'_>, worker: &Worker) -> Result<(), &'static str> {
    let (is_damaged, headers) = (packet.has_bad_checksum(), packet.headers().or(Err("malformed"))?);
    match headers.five_tuple() {
        _ if headers.vlan().is_some() => Err("tagged"),
        None => Err("not_ip"),
        _ if headers.ethernet().destination != worker.mac(worker.input()) => Err("not_for_us"),
        _ if is_damaged => Err("bad_checksum"),
        Some(flow) if !is_unicast(flow.source.ip()) => Err("bad_source"),
        Some(flow) if !is_unicast(flow.destination.ip()) => Err("bad_destination"),
        Some(_) => Ok(()),
    }
}

#[inline]
fn destination_of(packet: &Mbuf) -> Option<IpAddr> {
    let addresses = &packet.data()[Layout::parse(packet.data())?.network?.addresses()];
    if addresses.len() == 8 {
        addresses.last_chunk::<4>().map(|&it| it.into())
    } else {
        addresses.last_chunk::<16>().map(|&it| it.into())
    }
}

#[inline(always)]
fn address(packet: &mut Mbuf, source: MacAddr, destination: MacAddr) {
    if let Some(link) = Ethernet::at_mut(packet.data_mut(), 0) {
        link.set_addresses(source, destination);
    }
}

/// Sends `packet` to a known neighbour, in fragments if need be. `fragments` is empty.
#[inline(never)]
fn transmit(
    own: &Addresses,
    fragments: &mut Burst,
    (port, mac): (PortId, MacAddr),
    mut packet: Mbuf,
    worker: &mut Worker,
) {
    address(&mut packet, worker.mac(port), mac);
    let (mtu, is_uncut) = (worker.mtu(port), packet.segment_size().is_some());
    let Ok(headers) = packet.parse() else { return worker.discard(packet, "malformed") };
    let may_split = headers.ipv6().is_none_or(|ip| own.contains(ip.source.into()));
    let (network, len) = (headers.layout().network, headers.ip_len());
    if is_uncut || len <= mtu.into() {
        // What follows IP is padding, which may be all that is too long.
        packet.truncate(
            network.filter(|_| !is_uncut).map_or(usize::MAX, |ip| (ip.offset + len).max(60)),
        );
        return worker.send(port, packet);
    }
    if !may_split {
        return worker.discard(packet, IcmpError::TooBig(mtu).name());
    }
    match packet.fragment(mtu, fastrand::u32(..), worker.cache(), fragments) {
        Ok(()) => {
            worker.count("fragmented", 1);
            fragments.drain().for_each(|fragment| worker.send(port, fragment));
        }
        Err(error) => worker.discard(packet, error.into()),
    }
}

impl Clone for Host {
    fn clone(&self) -> Self {
        Self {
            own: self.own.clone(),
            neighbours: self.neighbours.clone(),
            errors: self.errors.clone(),
            reports_unreachable: self.reports_unreachable,
            kept: Burst::new(MAX_BURST),
            fragments: Burst::new(MAX_BURST),
        }
    }
}

impl std::fmt::Debug for Host {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Host")
            .field("addresses", &self.own.0)
            .field("neighbours", &self.neighbours)
            .finish_non_exhaustive()
    }
}
