//! What becomes of one packet.

use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::sync::Arc;

use pollmode::header::{FiveTuple, Headers, Icmp, IcmpError, PacketBytes, ParsedPacket};
use pollmode::ip::{NextHop, Refusal};
use pollmode::lookup::{Found, Ipv4Net};
use pollmode::{PortId, Worker};

use crate::ports::{Endpoint, Ports};
use crate::session::Session;

pub const INSIDE: PortId = 0;
pub const OUTSIDE: PortId = 1;

pub enum Next {
    Send(NextHop),
    Worker(usize),
    /// It is for the NAT itself.
    Local,
}

#[derive(Clone)]
pub struct Translator {
    pub inside: Ipv4Net,
    pub outside: Ipv4Net,
    pub gateway: NextHop,
    pub ports: Arc<Ports>,
}

type Sessions<'a> = Found<'a, Endpoint, Session>;

/// A packet, with what is known of it.
struct Packet<'a> {
    headers: Headers<PacketBytes<'a>>,
    position: usize,
    source: SocketAddrV4,
    destination: SocketAddrV4,
    inside: Endpoint,
}

fn ends(flow: FiveTuple) -> Option<(SocketAddrV4, SocketAddrV4)> {
    match (flow.source, flow.destination) {
        (SocketAddr::V4(source), SocketAddr::V4(destination)) => Some((source, destination)),
        _ => None,
    }
}

impl Translator {
    /// A packet between two inside hosts goes out, and is then handed on to come in.
    fn is_inbound(&self, source: Ipv4Addr, worker: &Worker) -> bool {
        worker.input() == OUTSIDE || (worker.is_handed() && self.ports.is_public(source))
    }

    /// The key of a packet's session.
    #[inline]
    pub fn inside_end(&self, flow: Option<FiveTuple>, worker: &Worker) -> Endpoint {
        let Some((flow, (source, destination))) = flow.zip(flow.and_then(ends)) else {
            return Endpoint::NONE;
        };
        if self.is_inbound(*source.ip(), worker) {
            self.ports.holder(destination, flow.protocol)
        } else {
            Endpoint::new(source, flow.protocol)
        }
    }

    #[inline]
    pub fn translate(
        &self,
        packet: &mut ParsedPacket,
        inside: Endpoint,
        sessions: &mut Sessions,
        worker: &mut Worker,
    ) -> Result<Next, Refusal> {
        let (position, headers) = (packet.position(), packet.headers().or(Err("malformed"))?);
        let (source, destination) = headers.connection().and_then(ends).ok_or("untranslatable")?;
        let is_inbound = self.is_inbound(*source.ip(), worker);
        if self.inside.contains(source.ip()) == is_inbound {
            return Err("bad_source".into());
        } else if inside == Endpoint::NONE {
            // A stranger learns no more than that a ping is answered.
            return if headers.echo_id().is_some() {
                Ok(Next::Local)
            } else {
                Err("no_session".into())
            };
        }
        let owner = inside.address().ip().to_bits() % worker.workers() as u32;
        if owner as usize != worker.index() {
            return Ok(Next::Worker(owner as usize));
        }
        let packet = Packet { headers, position, source, destination, inside };
        if is_inbound {
            inbound(packet, sessions, worker)
        } else {
            self.outbound(packet, sessions, worker)
        }
    }

    #[inline]
    fn outbound(
        &self,
        mut packet: Packet,
        sessions: &mut Sessions,
        worker: &mut Worker,
    ) -> Result<Next, Refusal> {
        let Packet { position, destination, inside, .. } = packet;
        let is_hairpin = self.ports.is_public(*destination.ip());
        if self.inside.contains(destination.ip())
            || matches!(destination.ip().octets()[0], 0 | 127 | 224..)
            || (is_hairpin && self.ports.holder(destination, inside.protocol()) == Endpoint::NONE)
        {
            return Ok(Next::Local);
        }
        packet.headers.take_hop_within(worker.mtu(if is_hairpin { INSIDE } else { OUTSIDE }))?;
        let public = if packet.headers.icmp().is_some_and(|icmp| icmp.kind != Icmp::ECHO_REQUEST) {
            // An error neither opens nor refreshes a session.
            sessions.peek(position).ok_or("no_session")?.public
        } else if let Some(session) = sessions.get_mut(position) {
            session.public
        } else {
            self.open(position, inside, destination, sessions, worker)?
        };
        track_tcp(&mut packet, true, sessions, worker);
        packet.headers.translate_source(public.into()).then_some(()).ok_or("untranslatable")?;
        Ok(if is_hairpin {
            Next::Worker(worker.index())
        } else if self.outside.contains(destination.ip()) {
            Next::Send(NextHop::on_link(OUTSIDE))
        } else {
            Next::Send(self.gateway)
        })
    }

    #[cold]
    fn open(
        &self,
        position: usize,
        inside: Endpoint,
        peer: SocketAddrV4,
        sessions: &mut Sessions,
        worker: &mut Worker,
    ) -> Result<SocketAddrV4, Refusal> {
        let (protocol, own) = (inside.protocol(), worker.index());
        let replies_come_here = |public: SocketAddrV4| {
            let reply = FiveTuple { source: peer.into(), destination: public.into(), protocol };
            worker.worker_of(OUTSIDE, reply).is_none_or(|index| index == own)
        };
        let refusal = |reason| Refusal::new(reason, IcmpError::Prohibited);
        let public = self.ports.claim(inside, replies_come_here).ok_or(refusal("out_of_ports"))?;
        sessions.insert(position, Session::new(public, peer)).map(|_| public).map_err(|_| {
            self.ports.release(public, protocol);
            refusal("out_of_sessions")
        })
    }
}

#[inline]
fn inbound(mut packet: Packet, sessions: &mut Sessions, worker: &Worker) -> Result<Next, Refusal> {
    let session =
        sessions.peek(packet.position).filter(|session| session.public == packet.destination);
    let is_from_peer = session.ok_or("no_session")?.peer == packet.source;
    if worker.input() == OUTSIDE {
        packet.headers.take_hop_within(worker.mtu(INSIDE))?;
    }
    // Otherwise anybody could keep a session alive, or cut it short.
    if is_from_peer {
        track_tcp(&mut packet, false, sessions, worker);
    }
    packet
        .headers
        .translate_destination(packet.inside.address().into())
        .then_some(())
        .ok_or("untranslatable")?;
    Ok(Next::Send(NextHop::on_link(INSIDE)))
}

#[inline(always)]
fn track_tcp(packet: &mut Packet, is_outbound: bool, sessions: &mut Sessions, worker: &Worker) {
    let Some(flags) = packet.headers.tcp().map(|tcp| tcp.flags) else { return };
    let peer = if is_outbound { packet.destination } else { packet.source };
    if let Some(timeout) =
        sessions.get_mut(packet.position).map(|session| session.track(peer, is_outbound, flags))
    {
        sessions.expire_after(packet.position, timeout);
    }
    packet.headers.clamp_mss(worker.mtu(INSIDE).min(worker.mtu(OUTSIDE)) - 40);
}
