//! What becomes of one packet.

use std::net::{SocketAddr, SocketAddrV4};
use std::ops::RangeInclusive;
use std::sync::Arc;

use pollmode::header::{FiveTuple, Headers, Icmp, IcmpError, PacketBytes, ParsedPacket, Tcp};
use pollmode::ip::{NextHop, Refusal};
use pollmode::lookup::Found;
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
    /// The two networks' addresses, as numbers, which are quicker to compare.
    pub inside: RangeInclusive<u32>,
    pub outside: RangeInclusive<u32>,
    pub gateway: NextHop,
    pub ports: Arc<Ports>,
}

type Sessions<'a> = Found<'a, Endpoint, Session>;
type Packet<'a> = Headers<PacketBytes<'a>>;

/// The ends of a packet's connection.
pub struct Flow {
    source: SocketAddrV4,
    destination: SocketAddrV4,
    is_inbound: bool,
    /// The key of its session.
    pub inside: Endpoint,
}

impl Translator {
    #[inline(always)]
    pub fn flow(&self, connection: FiveTuple, worker: &Worker) -> Option<Flow> {
        let (SocketAddr::V4(source), SocketAddr::V4(destination)) =
            (connection.source, connection.destination)
        else {
            return None;
        };
        // A packet between two inside hosts goes out, and is then handed on to come in.
        let is_inbound =
            worker.input() == OUTSIDE || (worker.is_handed() && self.ports.is_public(*source.ip()));
        let inside = if is_inbound {
            self.ports.holder(destination, connection.protocol)
        } else {
            Endpoint::new(source, connection.protocol)
        };
        Some(Flow { source, destination, is_inbound, inside })
    }

    #[inline(always)]
    pub fn translate(
        &self,
        packet: &mut ParsedPacket,
        flow: Option<&Flow>,
        sessions: &mut Sessions,
        worker: &mut Worker,
    ) -> Result<Next, Refusal> {
        let (position, mut packet) = (packet.position(), packet.headers().or(Err("malformed"))?);
        let flow = flow.ok_or("untranslatable")?;
        if self.inside.contains(&flow.source.ip().to_bits()) == flow.is_inbound {
            return Err("bad_source".into());
        } else if flow.inside == Endpoint::NONE {
            // A stranger learns no more than that a ping is answered.
            return packet.echo_id().map(|_| Next::Local).ok_or("no_session".into());
        }
        let owner = flow.inside.address().ip().to_bits() % worker.workers() as u32;
        if owner as usize != worker.index() {
            Ok(Next::Worker(owner as usize))
        } else if flow.is_inbound {
            inbound(&mut packet, flow, position, sessions, worker)
        } else {
            self.outbound(&mut packet, flow, position, sessions, worker)
        }
    }

    #[inline(always)]
    fn outbound(
        &self,
        packet: &mut Packet,
        flow: &Flow,
        position: usize,
        sessions: &mut Sessions,
        worker: &mut Worker,
    ) -> Result<Next, Refusal> {
        let &Flow { destination, inside, .. } = flow;
        let is_hairpin = self.ports.is_public(*destination.ip());
        if self.inside.contains(&destination.ip().to_bits())
            || (is_hairpin && self.ports.holder(destination, inside.protocol()) == Endpoint::NONE)
        {
            return Ok(Next::Local);
        }
        packet.take_hop_within(worker.mtu(if is_hairpin { INSIDE } else { OUTSIDE }))?;
        let is_refusal = packet.icmp().is_some_and(|icmp| icmp.kind != Icmp::ECHO_REQUEST)
            || packet.tcp().is_some_and(|tcp| tcp.flags & Tcp::RST != 0);
        let (public, is_tracked) = if is_refusal {
            // A stranger can draw an error or a reset, so those neither open nor refresh a session.
            let session = sessions.peek(position).ok_or("no_session")?;
            (session.public, session.peer == destination)
        } else if let Some(session) = sessions.get_mut(position) {
            (session.public, true)
        } else {
            (self.open(position, inside, destination, sessions, worker)?, true)
        };
        pass_tcp(packet, flow, is_tracked.then_some(position), sessions, worker);
        packet.translate_source(public.into()).then_some(()).ok_or("untranslatable")?;
        Ok(if is_hairpin {
            Next::Worker(worker.index())
        } else if self.outside.contains(&destination.ip().to_bits()) {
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

#[inline(always)]
fn inbound(
    packet: &mut Packet,
    flow: &Flow,
    position: usize,
    sessions: &mut Sessions,
    worker: &Worker,
) -> Result<Next, Refusal> {
    let session = sessions.peek(position).filter(|session| session.public == flow.destination);
    let is_from_peer = session.ok_or("no_session")?.peer == flow.source;
    if worker.input() == OUTSIDE {
        packet.take_hop_within(worker.mtu(INSIDE))?;
    }
    // Otherwise anybody could keep a session alive, or cut it short.
    pass_tcp(packet, flow, is_from_peer.then_some(position), sessions, worker);
    packet
        .translate_destination(flow.inside.address().into())
        .then_some(())
        .ok_or("untranslatable")?;
    Ok(Next::Send(NextHop::on_link(INSIDE)))
}

/// Clamps a segment's MSS, and has the session at `position`, if that is given, follow it.
#[inline(always)]
fn pass_tcp(
    packet: &mut Packet,
    flow: &Flow,
    position: Option<usize>,
    sessions: &mut Sessions,
    worker: &Worker,
) {
    let Some(flags) = packet.tcp().map(|tcp| tcp.flags) else { return };
    let peer = if flow.is_inbound { flow.source } else { flow.destination };
    if let Some(position) = position
        && let Some(session) = sessions.get_mut(position)
    {
        let timeout = session.track(peer, !flow.is_inbound, flags);
        sessions.expire_after(position, timeout);
    }
    packet.clamp_mss(worker.mtu(INSIDE).min(worker.mtu(OUTSIDE)) - 40);
}
