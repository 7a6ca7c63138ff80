//! Cutting an oversized TCP or UDP packet into frames, as a NIC's segmentation offload does.

use pollmode_mbuf::header::{
    Header, IpVersion, Ipv4, Ipv6, Layout, Network, Tcp, Transport, Udp, protocol,
};
use pollmode_mbuf::{Cache, Mbuf, checksum};

/// The most bytes of headers that are repeated in each piece.
const MAX_HEADERS: usize = 256;

/// The bytes of a packet, which need not be contiguous.
pub trait Frame {
    /// The pieces that hold `len` bytes from `offset` on.
    fn range(&self, offset: usize, len: usize) -> impl Iterator<Item = &[u8]>;
}

impl Frame for [u8] {
    fn range(&self, offset: usize, len: usize) -> impl Iterator<Item = &[u8]> {
        self.get(offset..offset + len).into_iter()
    }
}

impl Frame for Mbuf {
    fn range(&self, offset: usize, len: usize) -> impl Iterator<Item = &[u8]> {
        Self::range(self, offset, len)
    }
}

/// How far the cutting of one packet has come. It can pause whenever buffers or room run out.
///
/// TCP is cut into segments; UDP into separate datagrams, as Linux's `UDP_SEGMENT` does.
#[derive(Debug)]
pub struct Segmenter {
    headers: [u8; MAX_HEADERS],
    headers_len: usize,
    network: Network,
    transport: Transport,
    payload_len: usize,
    piece_size: usize,
    pieces_made: usize,
}

impl Segmenter {
    /// Plans pieces with `piece_size` bytes of payload for a packet of `len` bytes that begins with
    /// `start`. Returns `None` unless that holds all the headers of a whole TCP or UDP packet.
    pub fn new(start: &[u8], len: usize, piece_size: u16) -> Option<Self> {
        let network = Layout::parse(start)?.network.filter(|network| !network.source_routed)?;
        let transport = network.whole_transport()?;
        let transport_len = match transport.protocol {
            protocol::TCP => Some(Tcp::at(start, transport.offset)?.header_len())
                .filter(|&len| len >= Tcp::LEN)?,
            protocol::UDP => Udp::LEN,
            _ => return None,
        };
        let headers_len = transport.offset + transport_len;
        let mut headers = [0; MAX_HEADERS];
        headers.get_mut(..headers_len)?.copy_from_slice(start.get(..headers_len)?);
        let payload_len = len.min(network.end).checked_sub(headers_len)?;
        let piece_size = usize::from(piece_size);
        let fits_length_field =
            headers_len - network.offset + piece_size.min(payload_len) <= u16::MAX.into();
        (piece_size > 0 && fits_length_field).then_some(Self {
            headers,
            headers_len,
            network,
            transport,
            payload_len,
            piece_size,
            pieces_made: 0,
        })
    }

    /// Where the TCP or UDP header starts.
    pub fn transport_offset(&self) -> usize {
        self.transport.offset
    }

    /// The length of the longest piece.
    pub fn longest_piece(&self) -> usize {
        self.headers_len + self.piece_size.min(self.payload_len)
    }

    /// The length of all the pieces together.
    pub fn total_len(&self) -> usize {
        (self.pieces_made + self.remaining()) * self.headers_len + self.payload_len
    }

    /// The pieces that are still to be made.
    pub fn remaining(&self) -> usize {
        self.payload_len.div_ceil(self.piece_size).max(1) - self.pieces_made
    }

    /// Makes the next piece of `frame`, checksums and all; `None` if done or out of buffers.
    pub fn next_piece(&mut self, frame: &(impl Frame + ?Sized), cache: &mut Cache) -> Option<Mbuf> {
        if self.remaining() == 0 {
            return None;
        }
        let done = self.pieces_made * self.piece_size;
        let payload_len = self.piece_size.min(self.payload_len - done);
        let mut network = self.network;
        network.end = self.headers_len + payload_len;

        let mut piece = cache.alloc(network.end)?;
        let mut headers = self.headers;
        self.adjust(&mut headers, network.end)?;
        checksum::fill_ip(&mut headers, &network);
        let mut written = 0;
        for bytes in [&headers[..self.headers_len]]
            .into_iter()
            .chain(frame.range(self.headers_len + done, payload_len))
        {
            piece.write_at(written, bytes).ok()?;
            written += bytes.len();
        }
        checksum::fill_transport(&mut piece, &network);
        self.pieces_made += 1;
        Some(piece)
    }

    /// Turns the packet's headers into those of the next piece, which is `len` bytes long.
    fn adjust(&self, headers: &mut [u8], len: usize) -> Option<()> {
        let ip_len = len - self.network.offset;
        match self.network.version {
            IpVersion::V4 => {
                let ip = Ipv4::at_mut(headers, self.network.offset)?;
                ip.total_len.set(ip_len as u16);
                ip.id.set(ip.id.get().wrapping_add(self.pieces_made as u16));
            }
            IpVersion::V6 => Ipv6::at_mut(headers, self.network.offset)?
                .payload_len
                .set((ip_len - Ipv6::LEN) as u16),
        }
        if self.transport.protocol == protocol::UDP {
            Udp::at_mut(headers, self.transport.offset)?
                .len
                .set((len - self.transport.offset) as u16);
            return Some(());
        }
        let tcp = Tcp::at_mut(headers, self.transport.offset)?;
        tcp.sequence
            .set(tcp.sequence.get().wrapping_add((self.pieces_made * self.piece_size) as u32));
        if self.pieces_made > 0 {
            tcp.flags &= !Tcp::CWR;
        }
        if self.remaining() > 1 {
            tcp.flags &= !(Tcp::FIN | Tcp::PSH);
        }
        Some(())
    }
}
