//! Putting a frame into a tunnel, and taking it out, without moving it: VXLAN (RFC 7348) and GRE (RFC 2890).

use std::net::IpAddr;

use super::build::Carried;
use super::encapsulation::VXLAN_HAS_VNI;
use super::{
    Be16, Encapsulation, Ethernet, Frame, Header, IpVersion, Ipv4, Ipv6, Layout, MacAddr,
    TunnelKind, Udp, ether_type, gre, protocol, tunnel_port,
};
use crate::checksum::{self, Sum};
use crate::{Flags, Mbuf};

/// The addresses in a tunnel's outer headers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tunnel {
    /// This end's Ethernet and IP addresses.
    pub source: (MacAddr, IpAddr),
    /// The next hop's Ethernet address, and the far end's IP address.
    pub destination: (MacAddr, IpAddr),
}

impl Tunnel {
    /// The UDP port of VXLAN.
    pub const VXLAN_PORT: u16 = tunnel_port::VXLAN;

    /// A tunnel between two ends.
    pub fn new(source: (MacAddr, IpAddr), destination: (MacAddr, IpAddr)) -> Self {
        Self { source, destination }
    }
}

/// Why a frame was not put into a tunnel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum TunnelError {
    /// The outer headers do not fit the headroom.
    #[error("the outer headers do not fit the packet's headroom")]
    NoHeadroom,
    /// The outer packet would be too long for IP.
    #[error("the packet is too long for the outer IP header")]
    TooLong,
    /// The frame is shorter than an Ethernet header, so the far end would refuse it.
    #[error("the frame is shorter than an Ethernet header")]
    TooShort,
    /// It has the flag [`SEGMENT`](Flags::SEGMENT).
    #[error("the packet has yet to be segmented; turn the sender's TSO and GSO, and GRO here, off")]
    Unsegmented,
    /// The network identifier has more than 24 bits.
    #[error("a VXLAN network identifier has 24 bits")]
    Vni,
}

impl Mbuf {
    /// Wraps the frame in VXLAN. The source port follows from the inner flow, so that RSS can spread them.
    ///
    /// Over IPv4 the outer UDP header has no checksum, as the RFC advises.
    pub fn push_vxlan(&mut self, tunnel: &Tunnel, vni: u32) -> Result<(), TunnelError> {
        let [0, high, middle, low] = vni.to_be_bytes() else { return Err(TunnelError::Vni) };
        let vxlan = [VXLAN_HAS_VNI, 0, 0, 0, high, middle, low, 0];
        let (source, destination) = (tunnel.source.1, tunnel.destination.1);
        self.finish_checksums()?;
        let sum = (source.is_ipv6() || destination.is_ipv6())
            .then(|| self.segments().fold(Sum::of(&vxlan), Sum::and));
        let port = 0xc000 | flow_entropy(self.data(), Layout::parse(self.data()), 0);
        let outer =
            Frame::udp((source, port).into(), (destination, Tunnel::VXLAN_PORT).into(), &[]);
        self.wrap(tunnel, outer, &vxlan, sum)
    }

    /// Wraps the frame in GRE, as Linux's `gretap` does.
    pub fn push_gre(&mut self, tunnel: &Tunnel, key: Option<u32>) -> Result<(), TunnelError> {
        let [a, b, c, d] = key.unwrap_or(0).to_be_bytes();
        let [high, low] = ether_type::BRIDGED.to_be_bytes();
        let gre = [key.map_or(0, |_| gre::HAS_KEY), 0, high, low, a, b, c, d];
        let outer =
            Frame::ip(tunnel.source.1, tunnel.destination.1, Carried::Other(protocol::GRE), &[]);
        self.finish_checksums()?;
        self.wrap(tunnel, outer, &gre[..key.map_or(4, |_| 8)], None)
    }

    /// Leaves the frame that a VXLAN packet carries, and returns its network identifier. Any other packet
    /// stays as it is. The outer addresses and checksums are not checked.
    pub fn pop_vxlan(&mut self) -> Option<u32> {
        self.pop_bridged(TunnelKind::Vxlan)?.id
    }

    /// Likewise for an Ethernet frame in GRE. Returns its key, as [`push_gre`](Self::push_gre) takes it.
    pub fn pop_gre(&mut self) -> Option<Option<u32>> {
        self.pop_bridged(TunnelKind::Gre).map(|tunnel| tunnel.id)
    }

    /// Takes `len` bytes off the front, and puts `headers` there, which begin with Ethernet's.
    ///
    /// The lengths and checksums of their IP, UDP, GRE, GTP and PPP headers are filled in. UDP gets a checksum over
    /// IPv6, or if it has one that is not 0. Its source port follows from the inner flow if it is 0.
    #[doc(hidden)]
    pub fn replace_headers(&mut self, len: usize, headers: &[u8]) -> Result<(), TunnelError> {
        self.finish_checksums()?;
        let new_len = self.len().saturating_sub(len) + headers.len();
        if len > self.data().len() || new_len < Ethernet::LEN {
            return Err(TunnelError::TooShort);
        } else if headers.len() > self.headroom() + len {
            return Err(TunnelError::NoHeadroom);
        } else if new_len > u16::MAX.into() {
            return Err(TunnelError::TooLong);
        }
        let room = self.advance(len).and_then(|()| self.prepend(headers.len()));
        room.or(Err(TunnelError::NoHeadroom))?.copy_from_slice(headers);
        self.finish_headers(headers.len());
        Ok(())
    }

    /// Fills in those of the outermost headers that begin within the first `new` bytes.
    fn finish_headers(&mut self, new: usize) -> Option<()> {
        let (len, frame) = (self.len(), self.data_mut());
        let put = |frame: &mut [u8], field: usize, value: usize| {
            frame
                .get_mut(field..field + 2)
                .map(|it| it.copy_from_slice(&(value as u16).to_be_bytes()))
        };
        if let Some(ip) = Layout::parse(frame)?.network.filter(|ip| ip.offset < new) {
            match ip.version {
                IpVersion::V4 => {
                    Ipv4::at_mut(frame, ip.offset)?.total_len.set((len - ip.offset) as u16);
                }
                IpVersion::V6 => put(frame, ip.offset + 4, len - ip.offset - Ipv6::LEN)?,
            }
            checksum::fill_ip(frame, &ip);
        }
        let layout = Layout::parse(frame)?;
        let tunnel = layout.encapsulation(frame).filter(|tunnel| tunnel.offset < new);
        match tunnel.map(|tunnel| (tunnel.kind, tunnel.offset)) {
            Some((TunnelKind::GtpU, start)) => put(frame, start + 2, len - start - 8)?,
            Some((TunnelKind::Pppoe, start)) => put(frame, start + 4, len - start - 6)?,
            Some((TunnelKind::Gre, _)) => {
                return checksum::fill_gre(self, &layout.network?).then_some(());
            }
            _ => {}
        }
        let entropy = flow_entropy(frame, tunnel.and_then(|tunnel| tunnel.inner), new);
        let network = layout.network?;
        let transport =
            network.transport.filter(|it| it.protocol == protocol::UDP && it.offset < new)?;
        let udp = Udp::at_mut(frame, transport.offset)?;
        udp.len.set((len - transport.offset) as u16);
        if udp.source_port.get() == 0 {
            udp.source_port.set(0xc000 | entropy);
        }
        let has_checksum = network.version == IpVersion::V6 || udp.checksum != Be16::new(0);
        (has_checksum && checksum::fill_transport(self, &network)).then_some(())
    }

    fn pop_bridged(&mut self, kind: TunnelKind) -> Option<Encapsulation> {
        let headers = self.parse().ok()?;
        let tunnel = headers.encapsulation().filter(|it| it.kind == kind && it.is_bridged)?;
        let layout = headers.layout;
        self.unwrap_at(&layout, tunnel.payload).map(|()| tunnel)
    }

    /// Fills in the requested checksums now, because a port would apply the requests to the outer headers.
    fn finish_checksums(&mut self) -> Result<(), TunnelError> {
        let requests = self.flags() & Flags::FILL_CHECKSUMS;
        if self.flags().contains(Flags::SEGMENT) {
            return Err(TunnelError::Unsegmented);
        }
        self.gather_headers();
        let network = Layout::parse(self.data()).and_then(|layout| layout.network);
        if let Some(network) = network.filter(|_| !requests.is_empty()) {
            if requests.contains(Flags::FILL_L4_CHECKSUM) {
                checksum::fill_transport(self, &network);
            }
            if requests.contains(Flags::FILL_IP_CHECKSUM) {
                checksum::fill_ip(self.data_mut(), &network);
            }
        }
        self.remove_flags(requests);
        Ok(())
    }

    fn wrap(
        &mut self,
        tunnel: &Tunnel,
        outer: Frame<'_>,
        shim: &[u8],
        sum: Option<Sum>,
    ) -> Result<(), TunnelError> {
        if self.len() < Ethernet::LEN {
            return Err(TunnelError::TooShort);
        }
        let outer = outer.between(tunnel.source.0, tunnel.destination.0);
        let head = outer.head(shim.len() + self.len(), sum).ok_or(TunnelError::TooLong)?;
        let room =
            self.prepend(head.bytes().len() + shim.len()).or(Err(TunnelError::NoHeadroom))?;
        let (first, second) = room.split_at_mut(head.bytes().len());
        first.copy_from_slice(head.bytes());
        second.copy_from_slice(shim);
        Ok(())
    }

    /// Leaves what the outer packet has from `inner` on.
    fn unwrap_at(&mut self, outer: &Layout, inner: usize) -> Option<()> {
        let network = outer.network?;
        let is_whole = inner + Ethernet::LEN <= network.end && self.segment_size().is_none();
        network.whole_transport().filter(|_| is_whole)?;
        self.advance(inner).ok()?;
        self.truncate(network.end - inner);
        self.remove_flags(Flags::FILL_CHECKSUMS | Flags::SEGMENT);
        Some(())
    }
}

/// Bits that are the same for all packets of a flow, its fragments apart. Without IP, they come from the Ethernet
/// addresses at `start`.
fn flow_entropy(frame: &[u8], layout: Option<Layout>, start: usize) -> u16 {
    let network = layout.and_then(|layout| layout.network);
    let addresses = network.map_or(start..start + 12, |network| network.addresses());
    let ports = network.filter(|ip| ip.whole_transport().is_some()).and_then(|ip| ip.ports());
    let fields = std::iter::once(addresses).chain(ports).filter_map(|field| frame.get(field));
    fields.fold(0, crc32c::crc32c_append) as u16
}
