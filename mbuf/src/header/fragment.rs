//! Fragments of IPv4 (RFC 791) and IPv6 (RFC 8200): reading their headers, and making them.

use std::ops::Range;

use super::{Be16, Fragment, Header, Headers, IpVersion, Ipv4, Ipv6, Network, Storage, protocol};
use crate::{Burst, Cache, Mbuf, checksum};

const MORE_V4: u16 = 0x2000;
const OFFSET_V4: u16 = 0x1fff;
const HEADER_V6: usize = 8;

/// A fragment's place in its datagram.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FragmentHeader {
    /// What the datagram's fragments have in common, with their addresses and IPv4's protocol.
    pub id: u32,
    /// Where its bytes belong.
    pub offset: usize,
    /// Whether others follow it.
    pub has_more: bool,
    /// Where its bytes are in its frame.
    pub payload: Range<usize>,
}

/// Why a packet was not fragmented. In a closure that gives a reason for dropping a packet, `?` makes one of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum FragmentError {
    /// It is not sound IP, or has yet to be segmented.
    #[error("the packet is not IP, is malformed, or has yet to be segmented")]
    Malformed,
    /// It is IPv4 that forbids it, or a fragment of IPv6.
    #[error("the packet may not be fragmented")]
    Forbidden,
    /// The MTU leaves no room beside the headers, or the burst has none for so many fragments.
    #[error("the MTU is too small for the headers, or the burst for the fragments")]
    NoRoom,
    /// The pool is empty.
    #[error("the pool has too few buffers for the fragments")]
    NoBuffer,
}

impl From<FragmentError> for &'static str {
    fn from(error: FragmentError) -> Self {
        match error {
            FragmentError::Malformed => "malformed",
            FragmentError::Forbidden | FragmentError::NoRoom => "too_big",
            FragmentError::NoBuffer => "no_buffer",
        }
    }
}

/// One of IPv6's extension headers.
struct Extension {
    protocol: u8,
    /// Where the field is that names it.
    named_at: usize,
    bytes: Range<usize>,
}

/// The extension headers that the parser has passed.
fn extensions(frame: &[u8], network: &Network) -> impl Iterator<Item = Extension> {
    let (mut named_at, mut start, end) =
        (network.offset + 6, network.offset + Ipv6::LEN, network.headers_end);
    std::iter::from_fn(move || {
        let (protocol, units) =
            (*frame.get(named_at)?, *frame.get(start + 1).filter(|_| start < end)?);
        let bytes = start..start + super::layout::extension_len(protocol, units);
        let extension = Extension { protocol, named_at, bytes };
        (named_at, start) = (start, extension.bytes.end);
        Some(extension)
    })
}

#[inline(always)]
fn fragment_header_v6(frame: &[u8], network: &Network) -> Option<Extension> {
    let (named_at, start) = (network.offset + 6, network.offset + Ipv6::LEN);
    // Mostly it is the only one.
    if network.headers_end == start + HEADER_V6 && frame[named_at] == protocol::FRAGMENT {
        return Some(Extension {
            protocol: protocol::FRAGMENT,
            named_at,
            bytes: start..network.headers_end,
        });
    }
    extensions(frame, network).filter(|extension| extension.protocol == protocol::FRAGMENT).last()
}

impl<B: Storage> Headers<B> {
    /// Its place in its datagram, if it [is a fragment](Self::is_fragment).
    #[inline(always)]
    pub fn fragment(&self) -> Option<FragmentHeader> {
        self.layout.network?.fragment_header(self.bytes())
    }
}

impl Network {
    /// Its place in its datagram, if this header of `frame` is a fragment's.
    #[doc(hidden)]
    #[inline(always)]
    pub fn fragment_header(&self, frame: &[u8]) -> Option<FragmentHeader> {
        let ip = match self.version {
            _ if self.fragment == Fragment::Whole => return None,
            IpVersion::V4 => Ipv4::at(frame, self.offset)?,
            IpVersion::V6 => return fragment_v6(frame, self),
        };
        Some(FragmentHeader {
            id: ip.id.get().into(),
            offset: usize::from(ip.flags_offset.get() & OFFSET_V4) * 8,
            has_more: ip.flags_offset.get() & MORE_V4 != 0,
            payload: self.headers_end..self.end,
        })
    }
}

#[inline(always)]
fn fragment_v6(frame: &[u8], network: &Network) -> Option<FragmentHeader> {
    let header = fragment_header_v6(frame, network)?.bytes;
    let &[_, _, high, low, a, b, c, d] = frame.get(header.clone())? else { return None };
    Some(FragmentHeader {
        id: u32::from_be_bytes([a, b, c, d]),
        offset: usize::from(u16::from_be_bytes([high, low]) & !7),
        has_more: low & 1 != 0,
        payload: header.end..network.end,
    })
}

/// How one packet is cut.
struct Cuts {
    network: Network,
    /// Where the headers end that each fragment repeats.
    repeated: usize,
    /// Over IPv6, where the field is that names what follows them.
    named_at: usize,
    /// The bytes of the fragment header that is added.
    added: usize,
    id: u32,
}

impl Mbuf {
    /// Appends copies of the packet's bytes to `fragments`, in order, as IP packets of at most `mtu` bytes. On failure it appends none.
    ///
    /// IPv4's keep their identification, and IPv6's get `id`, which should be random. Only its sender may fragment IPv6.
    pub fn fragment(
        &mut self,
        mtu: u16,
        id: u32,
        cache: &mut Cache,
        fragments: &mut Burst,
    ) -> Result<(), FragmentError> {
        self.finish_checksums().or(Err(FragmentError::Malformed))?;
        let cuts = self.plan_cuts(id)?;
        let (len, before) = (cuts.network.end - cuts.repeated, fragments.len());
        let step =
            usize::from(mtu).saturating_sub(cuts.repeated + cuts.added - cuts.network.offset) & !7;
        if step == 0 || len.div_ceil(step).max(1) > fragments.room() {
            return Err(FragmentError::NoRoom);
        }
        for start in (0..len.max(1)).step_by(step) {
            let piece = self.cut(&cuts, start..len.min(start + step), cache);
            if piece.is_none_or(|piece| fragments.push(piece).is_err()) {
                fragments.filter_from(before, |_| None);
                return Err(FragmentError::NoBuffer);
            }
        }
        Ok(())
    }

    fn plan_cuts(&mut self, id: u32) -> Result<Cuts, FragmentError> {
        let headers = self.parse().or(Err(FragmentError::Malformed))?;
        let (mut network, frame) =
            (headers.layout.network.ok_or(FragmentError::Malformed)?, headers.bytes());
        network.end = network.offset + headers.ip_len();
        if let Some(ip) = headers.ipv4() {
            if headers.fragment().is_some_and(|it| it.offset + it.payload.len() > u16::MAX.into()) {
                return Err(FragmentError::Malformed);
            }
            let cuts = Cuts { network, repeated: network.headers_end, named_at: 0, added: 0, id };
            return ip.may_be_fragmented().then_some(cuts).ok_or(FragmentError::Forbidden);
        }
        if fragment_header_v6(frame, &network).is_some() {
            return Err(FragmentError::Forbidden);
        }
        // Each fragment has the headers that routers read.
        let is_for_routers =
            |it: &Extension| matches!(it.protocol, protocol::HOP_BY_HOP | protocol::ROUTING);
        let last = extensions(frame, &network).filter(is_for_routers).last();
        let (named_at, repeated) = last
            .map_or((network.offset + 6, network.offset + Ipv6::LEN), |it| {
                (it.bytes.start, it.bytes.end)
            });
        Ok(Cuts { network, repeated, named_at, added: HEADER_V6, id })
    }

    fn cut(&self, cuts: &Cuts, part: Range<usize>, cache: &mut Cache) -> Option<Self> {
        let &Cuts { network, repeated, named_at, added, id } = cuts;
        let (mut piece, mut written) =
            (cache.alloc_unzeroed(repeated + added + part.len())?, repeated + added);
        piece.describe_like(self);
        piece.write_at(0, &self.data()[..repeated]).ok()?;
        for bytes in self.range(repeated + part.start, part.len()) {
            piece.write_at(written, bytes).ok()?;
            written += bytes.len();
        }
        let (len, has_more, frame) =
            (written - network.offset, repeated + part.end < network.end, piece.data_mut());
        if network.version == IpVersion::V4 {
            let ip = Ipv4::at_mut(frame, network.offset)?;
            let place = (ip.flags_offset.get() + (part.start / 8) as u16)
                | if has_more { MORE_V4 } else { 0 };
            (ip.total_len, ip.flags_offset) = (Be16::new(len as u16), Be16::new(place));
            if part.start > 0 {
                blank_uncopied_options(frame.get_mut(network.offset + Ipv4::LEN..repeated)?);
            }
            checksum::fill_ip(frame, &network);
        } else {
            Ipv6::at_mut(frame, network.offset)?.payload_len.set((len - Ipv6::LEN) as u16);
            let next = std::mem::replace(frame.get_mut(named_at)?, protocol::FRAGMENT);
            let ([high, low], [a, b, c, d]) =
                ((part.start as u16 | u16::from(has_more)).to_be_bytes(), id.to_be_bytes());
            frame
                .get_mut(repeated..repeated + added)?
                .copy_from_slice(&[next, 0, high, low, a, b, c, d]);
        }
        Some(piece)
    }

    /// Makes the headers of a first fragment, whose IP header is `network`, those of all the bytes that now follow them.
    /// Fails if those are too many for IP.
    #[doc(hidden)]
    #[inline]
    pub fn finish_reassembly(&mut self, network: &Network) -> Option<()> {
        let (len, frame) = (self.len() - network.offset, self.data_mut());
        if network.version == IpVersion::V4 {
            let ip = Ipv4::at_mut(frame, network.offset)?;
            let (len, checksum) = (
                len.try_into().ok()?,
                checksum::update(ip.checksum.get(), ip.flags_offset.get(), 0),
            );
            ip.checksum.set(checksum::update(checksum, ip.total_len.get(), len));
            (ip.total_len, ip.flags_offset) = (Be16::new(len), Be16::new(0));
            return Some(());
        }
        let Extension { named_at, bytes, .. } = fragment_header_v6(frame, network)?;
        Ipv6::at_mut(frame, network.offset)?
            .payload_len
            .set((len - Ipv6::LEN - HEADER_V6).try_into().ok()?);
        frame[named_at] = frame[bytes.start];
        frame.copy_within(..bytes.start, HEADER_V6);
        self.advance(HEADER_V6).ok()
    }
}

/// An option whose top bit is clear goes only into the first fragment.
fn blank_uncopied_options(mut options: &mut [u8]) {
    const NO_OPERATION: u8 = 1;
    loop {
        let len = match *options {
            [NO_OPERATION, ..] => 1,
            [2..=u8::MAX, len @ 2..=u8::MAX, ..] => options.len().min(len.into()),
            _ => return,
        };
        let option;
        (option, options) = options.split_at_mut(len);
        if option[0] & 0x80 == 0 {
            option.fill(NO_OPERATION);
        }
    }
}
