//! Putting a frame into a tunnel, and taking it out, without moving it.

use std::net::IpAddr;

use super::{
    Be16, Encapsulation, Ethernet, Header, Headers, IpVersion, Ipv4, Ipv6, Layout, MacAddr,
    TunnelKind, TunnelProtocol, Udp, protocol, tunnel_port,
};
use crate::{Flags, Mbuf, checksum};

/// Geneve's bits for a control message, and for options that a receiver must understand.
const GENEVE_NOT_PLAIN: u8 = 0xc0;

/// The addresses in a tunnel's outer headers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tunnel {
    /// This end's Ethernet and IP addresses.
    pub source: (MacAddr, IpAddr),
    /// The next hop's Ethernet address, and the far end's IP address.
    pub destination: (MacAddr, IpAddr),
    /// The far end's UDP port, if it is not the protocol's own.
    pub udp_port: Option<u16>,
}

impl Tunnel {
    /// The UDP port of VXLAN.
    pub const VXLAN_PORT: u16 = tunnel_port::VXLAN;

    /// A tunnel between two ends.
    pub fn new(source: (MacAddr, IpAddr), destination: (MacAddr, IpAddr)) -> Self {
        Self { source, destination, udp_port: None }
    }

    /// The same, to another UDP port than its protocol's, such as Linux's 8472 for VXLAN.
    #[must_use]
    pub fn on_port(self, port: u16) -> Self {
        Self { udp_port: Some(port), ..self }
    }
}

/// Why a frame was not put into a tunnel. In a closure that gives a reason for dropping a packet, `?` makes one of it.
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
    /// The tunnel carries IP packets, and this is none.
    #[error("the tunnel carries IP, and the frame has no sound IP packet")]
    NotIp,
    /// It has the flag [`SEGMENT`](Flags::SEGMENT), and could not be cut there: it is not TCP or UDP, or is in a tunnel
    /// already, or the tunnel is a flow rule's, or GTP on another port.
    #[error("the packet has yet to be segmented, and could not be in this tunnel")]
    Unsegmented,
    /// The network identifier has more than 24 bits.
    #[error("a network identifier of VXLAN or Geneve has 24 bits")]
    Vni,
}

impl From<TunnelError> for &'static str {
    fn from(error: TunnelError) -> Self {
        match error {
            TunnelError::NoHeadroom => "no_headroom",
            TunnelError::TooLong => "too_big",
            TunnelError::NotIp => "not_ip",
            TunnelError::Unsegmented => "unsegmented",
            TunnelError::TooShort | TunnelError::Vni => "malformed",
        }
    }
}

impl Mbuf {
    /// Wraps the frame in VXLAN. For many packets, [prepare](Tunnel::prepare) the headers once.
    pub fn push_vxlan(&mut self, tunnel: &Tunnel, vni: u32) -> Result<(), TunnelError> {
        tunnel.prepare(TunnelProtocol::Vxlan(vni))?.push(self)
    }

    /// Wraps the frame in GRE, as Linux's `gretap` does.
    pub fn push_gre(&mut self, tunnel: &Tunnel, key: Option<u32>) -> Result<(), TunnelError> {
        tunnel.prepare(TunnelProtocol::Gretap(key))?.push(self)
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

    /// Likewise for any tunnel over IP that carries a frame or an IP packet. Returns what the tunnel was, with the
    /// offsets that it had. An IP packet gets the outer Ethernet addresses.
    ///
    /// A mark of congestion on the outer packet passes to the inner one, if that can have one. Geneve's control
    /// messages and critical options are left alone.
    pub fn pop_tunnel(&mut self) -> Option<Encapsulation> {
        self.pop(Layout::encapsulation)
    }

    /// Likewise for a UDP datagram of this `kind`, whatever its port.
    pub fn pop_tunnel_as(&mut self, kind: TunnelKind) -> Option<Encapsulation> {
        self.pop(|layout, frame| {
            let udp = layout
                .network?
                .transport
                .filter(|transport| transport.protocol == protocol::UDP)?;
            layout.encapsulation_at(frame, kind, udp.offset + Udp::LEN)
        })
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
        self.pop(|layout, frame| {
            layout.encapsulation(frame).filter(|it| it.kind == kind && it.is_bridged)
        })
    }

    fn pop(
        &mut self,
        find: impl FnOnce(&Layout, &[u8]) -> Option<Encapsulation>,
    ) -> Option<Encapsulation> {
        self.gather_headers();
        // A capture may have kept only the start of the packet, which is all that is needed.
        let (wire_len, is_uncut) = (self.wire_len(), self.segment_size().is_some());
        let is_truncated = wire_len > self.len();
        let headers = Headers::parse_start(self.borrow_bytes(), wire_len, false).ok();
        let headers = headers.filter(|headers| !is_uncut && !headers.is_fragment())?;
        let (tunnel, end, link) = (
            find(&headers.layout, headers.bytes())?,
            headers.layout.network?.end,
            *headers.ethernet(),
        );
        let (inner, is_congested) =
            (tunnel.inner.filter(|_| tunnel.label.is_none())?, headers.is_congested());
        if tunnel.kind == TunnelKind::Geneve
            && headers.bytes()[tunnel.offset + 1] & GENEVE_NOT_PLAIN != 0
        {
            return None;
        }
        let start = tunnel.payload - if tunnel.is_bridged { 0 } else { Ethernet::LEN };
        if !tunnel.is_bridged {
            self.write_at(
                start,
                Ethernet { ether_type: Be16::new(inner.ether_type), ..link }.bytes(),
            )
            .ok()?;
        }
        self.advance(start).ok()?;
        self.truncate(end - start);
        if is_truncated {
            self.set_wire_len(end - start);
        }
        self.remove_flags(Flags::FILL_CHECKSUMS);
        if is_congested && let Ok(mut headers) = self.parse() {
            headers.mark_congestion();
        }
        Some(tunnel)
    }

    /// Fills in the requested checksums now, because a port would apply the requests to the outer headers.
    #[inline]
    pub(super) fn finish_checksums(&mut self) -> Result<(), TunnelError> {
        let requests = self.flags() & Flags::FILL_CHECKSUMS;
        if self.flags().contains(Flags::SEGMENT) {
            return Err(TunnelError::Unsegmented);
        }
        self.gather_headers();
        if !requests.is_empty()
            && let Some(network) = Layout::parse(self.data()).and_then(|layout| layout.network)
        {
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
}

/// Bits that are the same for all packets of a flow, its fragments apart. Without IP, they come from the Ethernet
/// addresses at `start`.
pub(super) fn flow_entropy(frame: &[u8], layout: Option<Layout>, start: usize) -> u16 {
    let network = layout.and_then(|layout| layout.network);
    let addresses = network.map_or(start..start + 12, |network| network.addresses());
    let ports = network.filter(|ip| ip.whole_transport().is_some()).and_then(|ip| ip.ports());
    let fields = std::iter::once(addresses).chain(ports).filter_map(|field| frame.get(field));
    fields.fold(0, crc32c::crc32c_append) as u16
}
