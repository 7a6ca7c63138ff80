//! A tunnel's outer headers, made once and put before any number of packets.

use super::build::Carried;
use super::encapsulation::{GTP_USER_DATA, VXLAN_HAS_VNI};
use super::tunnel::flow_entropy;
use super::{
    Ethernet, Frame, Header, IpVersion, Ipv4, Ipv6, Layout, Network, Tunnel, TunnelError, Udp,
    ether_type, gre, protocol, tunnel_port,
};
use crate::checksum::{self, update};
use crate::{Flags, Mbuf};

const LONGEST_SHIM: usize = 8;
const CAPACITY: usize = Ethernet::LEN + Ipv6::LEN + Udp::LEN + LONGEST_SHIM;

/// What a tunnel speaks, with its identifier.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TunnelProtocol {
    /// Frames in VXLAN, with this network identifier.
    Vxlan(u32),
    /// Frames in Geneve, likewise.
    Geneve(u32),
    /// Frames in GRE, as Linux's `gretap` has them, perhaps with a key.
    Gretap(Option<u32>),
    /// IP packets in GRE, perhaps with a key.
    Gre(Option<u32>),
    /// IP packets in GTP-U, with this TEID.
    GtpU(u32),
    /// IP packets straight in IP.
    IpInIp,
}

impl TunnelProtocol {
    fn is_bridged(self) -> bool {
        matches!(self, Self::Vxlan(_) | Self::Geneve(_) | Self::Gretap(_))
    }
}

/// The headers of one tunnel. [`Tunnel::prepare`] makes them.
///
/// ```
/// # use pollmode_mbuf::header::{Frame, MacAddr, Tunnel, TunnelProtocol};
/// # use pollmode_mbuf::{Caches, Pool, PoolConfig};
/// # let (pool, mut caches) = (Pool::new(PoolConfig::new(64))?, Caches::default());
/// let [near, far] = [[192, 0, 2, 1], [192, 0, 2, 2]].map(|ip| (MacAddr([2; 6]), ip.into()));
/// let outer = Tunnel::new(near, far).prepare(TunnelProtocol::GtpU(7))?;
///
/// let frame = Frame::udp("10.0.0.1:5000".parse()?, "10.0.0.2:53".parse()?, b"query");
/// let mut packet = caches.of(&pool).alloc_frame(&frame).ok_or("the pool is empty")?;
/// outer.push(&mut packet)?;
/// assert_eq!(packet.pop_tunnel().and_then(|tunnel| tunnel.id), Some(7));
/// assert_eq!(packet.data()[12..], frame.to_vec()[12..]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OuterHeaders {
    /// As they are for no payload.
    bytes: [u8; CAPACITY],
    len: usize,
    /// Where the tunnel's own header starts.
    shim: usize,
    network: Network,
    protocol: TunnelProtocol,
}

impl Tunnel {
    /// Makes the outer headers. IPv4's has a TTL of 64, and forbids fragmenting.
    pub fn prepare(&self, protocol: TunnelProtocol) -> Result<OuterHeaders, TunnelError> {
        let (source, destination) = (self.source.1, self.destination.1);
        let in_udp = |port| {
            Frame::udp((source, 0).into(), (destination, self.udp_port.unwrap_or(port)).into(), &[])
        };
        let in_ip = |protocol| Frame::ip(source, destination, Carried::Other(protocol), &[]);
        let vni = |vni: u32| if vni >> 24 == 0 { Ok(vni << 8) } else { Err(TunnelError::Vni) };
        let [high, low] = ether_type::BRIDGED.to_be_bytes();
        let (frame, first, id) = match protocol {
            TunnelProtocol::Vxlan(id) => {
                (in_udp(tunnel_port::VXLAN), Some([VXLAN_HAS_VNI, 0, 0, 0]), Some(vni(id)?))
            }
            TunnelProtocol::Geneve(id) => {
                (in_udp(tunnel_port::GENEVE), Some([0, 0, high, low]), Some(vni(id)?))
            }
            TunnelProtocol::GtpU(id) => {
                (in_udp(tunnel_port::GTP_U), Some([0x30, GTP_USER_DATA, 0, 0]), Some(id))
            }
            TunnelProtocol::Gretap(key) | TunnelProtocol::Gre(key) => {
                (in_ip(protocol::GRE), Some([key.map_or(0, |_| gre::HAS_KEY), 0, high, low]), key)
            }
            TunnelProtocol::IpInIp => (in_ip(protocol::IPV4), None, None),
        };
        let head = frame
            .between(self.source.0, self.destination.0)
            .head(0, None)
            .ok_or(TunnelError::TooLong)?;
        let (mut bytes, shim) = ([0; CAPACITY], head.bytes().len());
        let all = head
            .bytes()
            .iter()
            .copied()
            .chain(first.into_iter().chain(id.map(u32::to_be_bytes)).flatten());
        let len = bytes.iter_mut().zip(all).map(|(place, byte)| *place = byte).count();
        let network = Network::at(&bytes, Ethernet::LEN).ok_or(TunnelError::TooShort)?;
        Ok(OuterHeaders { bytes, len, shim, network, protocol })
    }
}

impl OuterHeaders {
    /// By how much the MTU inside the tunnel is less than that outside.
    pub fn overhead(&self) -> u16 {
        (self.len - if self.protocol.is_bridged() { 0 } else { Ethernet::LEN }) as u16
    }

    /// Puts `packet` into the tunnel, without moving it. A tunnel for IP packets takes the place of its Ethernet header and tags.
    ///
    /// UDP's source port follows from the inner flow, so that RSS can spread them. UDP has a checksum only over IPv6.
    /// A packet with a [segment size](Mbuf::set_segment_size) is cut inside the tunnel when it is sent.
    #[inline]
    pub fn push(&self, packet: &mut Mbuf) -> Result<(), TunnelError> {
        packet.gather_headers();
        let layout = Layout::parse(packet.data()).ok_or(TunnelError::TooShort)?;
        let is_uncut = packet.segment_size().is_some();
        let (start, end) = match layout.network {
            _ if self.protocol.is_bridged() && !is_uncut => (0, packet.len()),
            Some(ip) if is_uncut => {
                (if self.protocol.is_bridged() { 0 } else { ip.offset }, ip.end.min(packet.len()))
            }
            Some(ip) if (ip.headers_end..=packet.len()).contains(&ip.end) => (ip.offset, ip.end),
            _ => return Err(TunnelError::NotIp),
        };
        let len = (self.len + end).saturating_sub(start);
        let counted = if self.network.version == IpVersion::V4 {
            Ethernet::LEN
        } else {
            self.network.headers_end
        };
        if len - counted > u16::MAX.into() {
            return Err(TunnelError::TooLong);
        } else if self.len > packet.headroom() + start {
            return Err(TunnelError::NoHeadroom);
        } else if is_uncut {
            self.ready_for_cutting(packet, &layout, end)?;
        } else {
            packet.finish_checksums()?;
        }
        let entropy = flow_entropy(packet.data(), Some(layout), 0);
        packet.truncate(end);
        let room = packet
            .advance(start)
            .and_then(|()| packet.prepend(self.len))
            .or(Err(TunnelError::NoHeadroom))?;
        room.copy_from_slice(&self.bytes[..self.len]);
        self.describe(room, len, layout.ether_type);
        if self.network.protocol == protocol::UDP {
            self.finish_udp(packet, entropy);
        }
        Ok(())
    }

    /// Fills in the lengths of a frame of `len` bytes, and what names the `inner` ether type.
    #[inline]
    fn describe(&self, headers: &mut [u8], len: usize, inner: u16) -> Option<()> {
        let carried = match self.protocol {
            TunnelProtocol::IpInIp if inner == ether_type::IPV6 => protocol::IPV6,
            _ => self.network.protocol,
        };
        if self.network.version == IpVersion::V4 {
            let (ip, len) = (Ipv4::at_mut(headers, Ethernet::LEN)?, (len - Ethernet::LEN) as u16);
            let checksum = update(ip.checksum.get(), ip.total_len.get(), len);
            ip.checksum.set(update(checksum, ip.protocol.into(), carried.into()));
            ip.total_len.set(len);
            ip.protocol = carried;
        } else {
            let ip = Ipv6::at_mut(headers, Ethernet::LEN)?;
            ip.payload_len.set((len - Ethernet::LEN - Ipv6::LEN) as u16);
            ip.next_header = carried;
        }
        let field = match self.protocol {
            TunnelProtocol::Gre(_) => inner,
            TunnelProtocol::GtpU(_) => (len - self.len) as u16,
            _ => return None,
        };
        headers
            .get_mut(self.shim + 2..self.shim + 4)
            .map(|it| it.copy_from_slice(&field.to_be_bytes()))
    }

    #[inline]
    fn finish_udp(&self, packet: &mut Mbuf, entropy: u16) -> Option<()> {
        let (start, len, is_uncut) =
            (self.network.headers_end, packet.len(), packet.segment_size().is_some());
        let udp = Udp::at_mut(packet.data_mut(), start)?;
        udp.source_port.set(0xc000 | entropy);
        udp.len.set(if is_uncut { Udp::UNCUT_TUNNEL } else { (len - start) as u16 });
        match self.network.version {
            IpVersion::V4 => {}
            // Each piece gets a checksum if this has any.
            IpVersion::V6 if is_uncut => udp.checksum.set(u16::MAX),
            IpVersion::V6 => {
                _ = checksum::fill_transport(packet, &Network { end: len, ..self.network });
            }
        }
        Some(())
    }

    /// The port will find the inner IP header by its length, which is now made to be `end`.
    #[cold]
    fn ready_for_cutting(
        &self,
        packet: &mut Mbuf,
        layout: &Layout,
        end: usize,
    ) -> Result<(), TunnelError> {
        let network = layout.network.ok_or(TunnelError::NotIp)?;
        let is_gtp_elsewhere = matches!(self.protocol, TunnelProtocol::GtpU(_))
            && Udp::at(&self.bytes, self.network.headers_end)
                .is_some_and(|udp| udp.destination_port.get() != tunnel_port::GTP_U);
        let is_cuttable = network.whole_transport().and(network.ports()).is_some();
        if !is_cuttable || is_gtp_elsewhere || packet.is_cut_inside_tunnel() {
            return Err(TunnelError::Unsegmented);
        }
        let (frame, len) = (packet.data_mut(), end - network.offset);
        if let Some(ip) =
            Ipv4::at_mut(frame, network.offset).filter(|_| network.version == IpVersion::V4)
        {
            ip.total_len.set(len as u16);
        } else if let Some(ip) = Ipv6::at_mut(frame, network.offset) {
            ip.payload_len.set((len - Ipv6::LEN) as u16);
        }
        packet.remove_flags(Flags::FILL_CHECKSUMS);
        Ok(())
    }
}

impl Mbuf {
    /// Whether [segmentation](Self::set_segment_size) would cut a packet that this one carries. Its headers are gathered.
    #[doc(hidden)]
    pub fn is_cut_inside_tunnel(&self) -> bool {
        let is_inside = || {
            let (frame, layout) = (self.data(), Layout::parse(self.data())?);
            let (outer, transport) = (layout.network?, layout.network?.whole_transport()?);
            if transport.protocol != protocol::UDP {
                return Some(matches!(
                    transport.protocol,
                    protocol::GRE | protocol::IPV4 | protocol::IPV6
                ));
            } else if Udp::at(frame, transport.offset)?.len.get() == Udp::UNCUT_TUNNEL {
                return Some(true);
            }
            let inner = layout.encapsulation(frame)?.inner?.network?;
            Some(inner.whole_transport()?.protocol == protocol::TCP && inner.end == outer.end)
        };
        is_inside() == Some(true)
    }
}
