//! A VXLAN endpoint that bridges one port to the remote endpoints of one network.
//!
//! ```text
//! vtep ACCESS UNDERLAY IP/LEN VNI REMOTE... [via=GATEWAY] [port=4789]
//! vtep net_af_packet0,iface=lan net_af_packet1,iface=wan 192.0.2.1/24 42 192.0.2.2 192.0.2.3
//! ```
//!
//! It learns where each station is, and floods to every remote until it knows. A packet that is too long for the
//! path to its remote is fragmented before it goes in, or else its sender is told the MTU. IPv6's senders go no lower
//! than 1,280 bytes, so for them a path must carry 1,330, or 1,350 over IPv6.
#![forbid(unsafe_code)]

#[cfg(test)]
mod tests;

use std::error::Error;
use std::net::IpAddr;
use std::time::Duration;

use pollmode::header::{
    Ethernet, FragmentError, Header, IcmpError, MacAddr, OuterHeaders, Tunnel, TunnelKind,
    TunnelProtocol,
};
use pollmode::ip::{self, Host, NextHop, Reassembler};
use pollmode::lookup::{FlowTable, IpNet};
use pollmode::{App, Burst, Flags, Mbuf, PortId, Worker, checksum};

const USAGE: &str = "usage: vtep ACCESS UNDERLAY IP/LEN VNI REMOTE... [via=GATEWAY] [port=N]";
const ACCESS: PortId = 0;
const UNDERLAY: PortId = 1;
const STATIONS: usize = 65_536;
const AGEING: Duration = Duration::from_mins(5);
/// After so long a path may have become wider again (RFC 1191).
const PATH_MTU_AGEING: Duration = Duration::from_mins(10);

#[derive(Clone)]
struct Remote {
    address: IpAddr,
    hop: NextHop,
    outer: OuterHeaders,
    /// What a router on the way has reported, and until when that holds.
    path_mtu: (u16, Duration),
}

struct Vtep {
    host: Host,
    reassembler: Reassembler,
    remotes: Vec<Remote>,
    /// Each station's place in `remotes`, or none if it is on the access port.
    stations: FlowTable<MacAddr, Option<usize>>,
    vni: u32,
    udp_port: u16,
    fragments: Burst,
}

impl Vtep {
    fn handle(&mut self, burst: &mut Burst, worker: &mut Worker) {
        let now = worker.now();
        if worker.input() == ACCESS {
            return burst.drain().for_each(|packet| self.bridge(packet, now, worker));
        }
        self.host.receive(burst, worker);
        self.reassembler.reassemble(burst, worker);
        for mut packet in burst.drain() {
            match self.decapsulate(&mut packet, now) {
                Ok(true) => worker.send(ACCESS, packet),
                Ok(false) => self.host.answer(packet, worker),
                Err(reason) => worker.discard(packet, reason),
            }
        }
    }

    /// Notes where the sender of `frame` is, and returns its destination.
    fn learn(
        &mut self,
        frame: &Mbuf,
        place: Option<usize>,
        now: Duration,
    ) -> Result<MacAddr, &'static str> {
        let link = Ethernet::at(frame.data(), 0)
            .filter(|link| !link.source.is_multicast())
            .ok_or("malformed")?;
        // A station that finds no room is flooded to.
        let _ = self.stations.insert(link.source, place, now);
        Ok(link.destination)
    }

    fn bridge(&mut self, packet: Mbuf, now: Duration, worker: &mut Worker) {
        match self.learn(&packet, None, now).map(|to| self.stations.peek(&to, now)) {
            Err(reason) => worker.discard(packet, reason),
            Ok(Some(None)) => worker.discard(packet, "same_segment"),
            Ok(Some(&Some(remote))) => self.fit(remote, packet, now, worker),
            Ok(None) => {
                for remote in 1..self.remotes.len() {
                    if let Some(copy) = worker.copy(&packet) {
                        self.fit(remote, copy, now, worker);
                    }
                }
                self.fit(0, packet, now, worker);
            }
        }
    }

    /// Sends `packet` to a remote, in pieces if it is too long for the path.
    fn fit(&mut self, remote: usize, mut packet: Mbuf, now: Duration, worker: &mut Worker) {
        let Self { host, remotes, fragments, .. } = self;
        let Remote { hop, outer, path_mtu: (reported, until), .. } = &remotes[remote];
        let path_mtu = worker.mtu(UNDERLAY).min(if now < *until { *reported } else { u16::MAX });
        let mut send = |mut packet: Mbuf, worker: &mut Worker| match outer.push(&mut packet) {
            Ok(()) => host.send(*hop, packet, worker),
            Err(error) => worker.discard(packet, error.into()),
        };
        let mtu = path_mtu.saturating_sub(outer.overhead());
        if packet.len() <= usize::from(mtu) + Ethernet::LEN {
            return send(packet, worker);
        }
        let Ok(headers) = packet.parse() else { return worker.discard(packet, "malformed") };
        let mtu = mtu.saturating_sub((headers.layout().link_len - Ethernet::LEN) as u16);
        let cut = match headers.ipv4() {
            Some(_) => packet.fragment(mtu, 0, worker.cache(), fragments),
            None => Err(FragmentError::Forbidden),
        };
        match cut {
            Ok(()) => fragments.drain().for_each(|fragment| send(fragment, worker)),
            Err(FragmentError::Forbidden) => host.refuse(packet, IcmpError::TooBig(mtu), worker),
            Err(error) => worker.discard(packet, error.into()),
        }
    }

    /// Returns whether `packet` was VXLAN, and is now the frame inside.
    fn decapsulate(&mut self, packet: &mut Mbuf, now: Duration) -> Result<bool, &'static str> {
        let headers = packet.parse().or(Err("malformed"))?;
        let Some(flow) =
            headers.connection().filter(|flow| self.host.is_own(flow.destination.ip()))
        else {
            return Ok(false);
        };
        let remote = self.remotes.iter().position(|remote| remote.address == flow.source.ip());
        if let Some((mtu, remote)) =
            headers.reported_mtu().zip(remote).filter(|_| flow.source.port() == self.udp_port)
        {
            let (path_mtu, least) = (
                &mut self.remotes[remote].path_mtu,
                if flow.source.is_ipv4() { 576 } else { 1280 },
            );
            if mtu < path_mtu.0 || now >= path_mtu.1 {
                *path_mtu = (mtu.max(least), now + PATH_MTU_AGEING);
            }
        }
        let is_vxlan = headers.udp().is_some() && flow.destination.port() == self.udp_port;
        let Some(network) = headers.layout().network.filter(|_| is_vxlan) else { return Ok(false) };
        let remote = remote.ok_or("unknown_remote")?;
        if checksum::verify(packet, &network).contains(Flags::L4_CHECKSUM_BAD) {
            return Err("bad_checksum");
        } else if packet.pop_tunnel_as(TunnelKind::Vxlan).ok_or("malformed")?.id != Some(self.vni) {
            return Err("other_vni");
        }
        self.learn(packet, Some(remote), now).map(|_| true)
    }

    fn tick(&mut self, worker: &mut Worker) {
        self.host.tick(worker);
        self.reassembler.tick(worker);
    }
}

fn app(arguments: &[&str]) -> Result<App, Box<dyn Error>> {
    let [access, underlay, own, vni, rest @ ..] = arguments else { return Err(USAGE.into()) };
    let (own, vni): (IpNet, u32) = (own.parse()?, vni.parse()?);
    let (mut addresses, mut gateway, mut udp_port) =
        (Vec::<IpAddr>::new(), None, Tunnel::VXLAN_PORT);
    for word in rest {
        match word.split_once('=') {
            None => addresses.push(word.parse()?),
            Some(("via", address)) => gateway = Some(address.parse()?),
            Some(("port", port)) => udp_port = port.parse()?,
            Some(_) => return Err(USAGE.into()),
        }
    }
    if addresses.is_empty()
        || addresses.iter().any(|address| address.is_ipv4() != own.addr().is_ipv4())
    {
        return Err("name at least one remote, and all in the IP version of the own address".into());
    }

    let mut app = App::new();
    assert_eq!([app.port(access)?, app.port(underlay)?], [ACCESS, UNDERLAY]);
    let (mut host, reassembler, mut remotes) =
        (Host::new(&mut app), Reassembler::new(&mut app), Vec::new());
    host.add_address(UNDERLAY, own);
    for address in addresses {
        let hop = host.next_hop(gateway.filter(|_| !own.contains(&address)).unwrap_or(address))?;
        // The host fills in the Ethernet addresses.
        let tunnel = Tunnel::new((MacAddr::default(), own.addr()), (MacAddr::default(), address));
        let outer = tunnel.on_port(udp_port).prepare(TunnelProtocol::Vxlan(vni))?;
        remotes.push(Remote { address, hop, outer, path_mtu: (0, Duration::ZERO) });
    }
    let state = move |_| {
        FlowTable::new(STATIONS, AGEING).map(|stations| {
            let (host, reassembler, remotes) = (host.clone(), reassembler.clone(), remotes.clone());
            Vtep { host, reassembler, remotes, stations, vni, udp_port, fragments: Burst::new(512) }
        })
    };
    app.try_stage_with(state, Vtep::handle).every(ip::TICK, Vtep::tick);
    Ok(app)
}

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let mut app = app(&arguments.iter().map(String::as_str).collect::<Vec<_>>())?;
    app.serve_control("vtep");
    Ok(app.start()?.wait()?)
}
