//! The headers that are repeated in each piece of a packet, and what differs from piece to piece.

use std::mem::offset_of;
use std::ops::Range;

use pollmode_mbuf::checksum::{self, Sum};
use pollmode_mbuf::header::{
    Header, IpVersion, Ipv4, Ipv6, Layout, Network, Tcp, Transport, Udp, gre, protocol, tunnel_port,
};

/// Room for Geneve with all its options, between two IPv6 headers.
const MAX_HEADERS: usize = 512;

/// The bytes of GTP that its length leaves out.
const GTP_LEN: u16 = 8;
const GRE_LEN: usize = 4;

/// The hop-by-hop header in which BIG TCP gives its length (RFC 2675), and its second to fourth bytes.
const JUMBO_LEN: usize = 8;
const JUMBO_OPTION: [u8; 3] = [0, 0xc2, 4];

/// Which TCP or UDP header a packet is cut at.
#[derive(Clone, Copy, Debug)]
pub enum CutAt {
    /// The one after the first IP header.
    Outermost,
    /// The one that starts so far into the frame.
    Offset(usize),
    /// The one of this protocol inside a tunnel, or else the outermost if it is of this protocol.
    Innermost(u8),
    /// The one inside a tunnel, of a packet that ends where the tunnel does.
    Inside,
}

/// One piece of a packet.
pub(super) struct Piece {
    pub(super) number: usize,
    pub(super) is_last: bool,
    pub(super) payload_before: usize,
    pub(super) payload_len: usize,
    pub(super) payload_sum: Sum,
}

#[derive(Debug)]
pub(super) struct Template {
    headers: [u8; MAX_HEADERS],
    len: usize,
    /// The IP header of the tunnel that the packet is in.
    tunnel: Option<Network>,
    network: Network,
    /// Where the payload is in the uncut packet.
    pub(super) payload: Range<usize>,
}

impl Template {
    /// Takes the headers from `start`, which begins a packet of `len` bytes.
    pub(super) fn new(place: CutAt, start: &[u8], len: usize) -> Option<Self> {
        let start = &start[..start.len().min(MAX_HEADERS)];
        let outer = Layout::parse(start)?.network?;
        let (transport, end) = (outer.whole_transport()?, len.min(outer.end));
        let (tunnel, network) = match place {
            CutAt::Outermost => (None, outer),
            CutAt::Offset(offset) if offset == transport.offset => (None, outer),
            CutAt::Offset(offset) => {
                let is_wanted = |inner: &Network, transport: Transport| {
                    transport.offset == offset && (inner.end == end || !inner.has_length())
                };
                (Some(outer), find_inner(start, &outer, is_wanted)?)
            }
            CutAt::Inside => {
                let is_wanted =
                    |inner: &Network, _| inner.ports().is_some() && inner.end == outer.end;
                let parsed = Layout::parse(start)?
                    .encapsulation(start)
                    .and_then(|tunnel| tunnel.inner?.network);
                let parsed = parsed.filter(|inner| inner.end == outer.end);
                (Some(outer), parsed.or_else(|| find_inner(start, &outer, is_wanted))?)
            }
            CutAt::Innermost(wanted) => {
                // Nothing says that there is a tunnel, so only a length that fits is believed.
                let is_wanted = |inner: &Network, transport: Transport| {
                    transport.protocol == wanted && (inner.end == end || inner.end == outer.end)
                };
                match find_inner(start, &outer, is_wanted) {
                    Some(inner) => (Some(outer), inner),
                    None => (transport.protocol == wanted).then_some((None, outer))?,
                }
            }
        };
        let transport = network.whole_transport().filter(|_| !network.source_routed)?;
        let transport_len = match transport.protocol {
            protocol::TCP => Some(Tcp::at(start, transport.offset)?.header_len())
                .filter(|&len| len >= Tcp::LEN)?,
            protocol::UDP => Udp::LEN,
            _ => return None,
        };
        let len = Some(transport.offset + transport_len).filter(|&len| len <= end)?;
        let mut headers = [0; MAX_HEADERS];
        headers.get_mut(..len)?.copy_from_slice(start.get(..len)?);

        let mut template = Self { headers, len, tunnel, network, payload: len..end };
        template.remove_jumbo_header(&network);
        let removed = tunnel.map_or(0, |tunnel| template.remove_jumbo_header(&tunnel));
        if template.len < len {
            let headers = &template.headers[..template.len];
            template.tunnel = tunnel.and_then(|tunnel| Network::at(headers, tunnel.offset));
            template.network = Network::at(headers, network.offset - removed)?;
        }
        Some(template)
    }

    /// Takes out the header that gives the uncut packet's length, which no piece may have. Returns its size.
    fn remove_jumbo_header(&mut self, network: &Network) -> usize {
        let at = network.offset + Ipv6::LEN;
        let Some(&[next_header, option @ ..]) =
            self.headers[..self.len].get(at..).and_then(<[u8]>::first_chunk::<4>)
        else {
            return 0;
        };
        let may_have_one = network.version == IpVersion::V6 && option == JUMBO_OPTION;
        let Some(ip) = Ipv6::at_mut(&mut self.headers, network.offset)
            .filter(|ip| may_have_one && ip.next_header == protocol::HOP_BY_HOP)
        else {
            return 0;
        };
        ip.next_header = next_header;
        self.headers.copy_within(at + JUMBO_LEN..self.len, at);
        self.len -= JUMBO_LEN;
        JUMBO_LEN
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// Whether the length fields can describe a piece with this much payload.
    pub(super) fn can_carry(&self, payload_len: usize) -> bool {
        self.len - self.tunnel.unwrap_or(self.network).offset + payload_len <= u16::MAX.into()
    }

    /// Gives `write` the finished headers of `piece`.
    pub(super) fn with_headers_of(
        &self,
        piece: &Piece,
        write: impl FnOnce(&[u8]) -> Option<()>,
    ) -> Option<()> {
        let mut headers = self.headers;
        let headers = &mut headers[..self.len];
        // From the inside out, since a tunnel's checksum covers the inner headers.
        piece.finish_ip(headers, &self.network)?;
        piece.finish_transport(headers, &self.network)?;
        if let Some(tunnel) = &self.tunnel {
            piece.finish_ip(headers, tunnel)?;
            piece.finish_tunnel(headers, tunnel)?;
        }
        write(headers)
    }
}

/// Finds the IP header inside a tunnel.
///
/// Nothing in a packet says what a UDP port stands for. What lies between the tunnel's UDP or GRE header and
/// the inner IP header is the same in every piece, so it is searched and not parsed.
fn find_inner(
    start: &[u8],
    outer: &Network,
    is_wanted: impl Fn(&Network, Transport) -> bool,
) -> Option<Network> {
    let Transport { protocol, offset, .. } = outer.whole_transport()?;
    let places = match protocol {
        protocol::UDP if !outer.source_routed => offset + Udp::LEN..start.len(),
        protocol::GRE => offset + GRE_LEN..start.len(),
        protocol::IPV4 | protocol::IPV6 => offset..offset + 1,
        _ => return None,
    };
    places
        .step_by(2)
        .filter_map(|place| Network::at(start, place))
        .find(|inner| inner.whole_transport().is_some_and(|transport| is_wanted(inner, transport)))
}

impl Piece {
    fn finish_ip(&self, headers: &mut [u8], network: &Network) -> Option<()> {
        let len = self.len_from(headers, network.offset);
        match network.version {
            IpVersion::V4 => {
                let ip = Ipv4::at_mut(headers, network.offset)?;
                ip.total_len.set(len);
                ip.id.set(ip.id.get().wrapping_add(self.number as u16));
                checksum::fill_ip(headers, network);
            }
            IpVersion::V6 => {
                Ipv6::at_mut(headers, network.offset)?.payload_len.set(len - Ipv6::LEN as u16);
            }
        }
        Some(())
    }

    fn finish_transport(&self, headers: &mut [u8], network: &Network) -> Option<()> {
        let Transport { protocol, offset, .. } = network.transport?;
        let len = self.len_from(headers, offset);
        let [high, low] = len.to_be_bytes();
        let pseudo_header =
            Sum::of(headers.get(network.addresses())?).and(&[0, protocol, high, low]);
        if protocol == protocol::UDP {
            Udp::at_mut(headers, offset)?.len.set(len);
            return self.fill_checksum(headers, offset, offset_of!(Udp, checksum), pseudo_header);
        }
        let tcp = Tcp::at_mut(headers, offset)?;
        tcp.sequence.set(tcp.sequence.get().wrapping_add(self.payload_before as u32));
        if self.number > 0 {
            tcp.flags &= !Tcp::CWR;
        }
        if !self.is_last {
            tcp.flags &= !(Tcp::FIN | Tcp::PSH);
        }
        self.fill_checksum(headers, offset, offset_of!(Tcp, checksum), pseudo_header)
    }

    /// A tunnel's UDP or GRE header gets a checksum only if the uncut packet's has one.
    fn finish_tunnel(&self, headers: &mut [u8], tunnel: &Network) -> Option<()> {
        let Transport { protocol, offset, .. } = tunnel.transport?;
        if protocol == protocol::UDP
            && Udp::at(headers, offset)?.destination_port.get() == tunnel_port::GTP_U
        {
            let start = offset + Udp::LEN;
            let len = self.len_from(headers, start).checked_sub(GTP_LEN)?;
            headers.get_mut(start + 2..start + 4)?.copy_from_slice(&len.to_be_bytes());
        }
        match protocol {
            protocol::UDP if Udp::at(headers, offset)?.checksum.get() == 0 => {
                let len = self.len_from(headers, offset);
                Udp::at_mut(headers, offset).map(|udp| udp.len.set(len))
            }
            protocol::UDP => self.finish_transport(headers, tunnel),
            protocol::GRE if headers.get(offset)? & gre::HAS_CHECKSUM != 0 => {
                self.fill_checksum(headers, offset, GRE_LEN, Sum::default())
            }
            _ => Some(()),
        }
    }

    /// Fills the field that is `field` bytes after `start` with the checksum of `seed` and all from `start` on.
    fn fill_checksum(
        &self,
        headers: &mut [u8],
        start: usize,
        field: usize,
        seed: Sum,
    ) -> Option<()> {
        let (before, rest) = headers.get_mut(start..)?.split_at_mut_checked(field)?;
        let (checksum, after) = rest.split_first_chunk_mut::<2>()?;
        // Every header has an even length, so the payload's sum can be added as one word.
        let payload = (!self.payload_sum.checksum()).to_be_bytes();
        *checksum = match seed.and(before).and(after).and(&payload).checksum() {
            // To UDP, zero means that there is no checksum.
            0 if field == offset_of!(Udp, checksum) => [0xff; 2],
            sum => sum.to_be_bytes(),
        };
        Some(())
    }

    fn len_from(&self, headers: &[u8], offset: usize) -> u16 {
        (headers.len() - offset + self.payload_len) as u16
    }
}
