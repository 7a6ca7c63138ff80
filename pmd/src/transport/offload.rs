//! The virtio-net header, in which Linux and virtio say what is left for a NIC to do, and doing that.

use std::mem::offset_of;
use std::sync::Arc;

use pollmode_mbuf::Counter;
use pollmode_txq::Segmenter;

use super::frame::Mtu;
use crate::checksum::Sum;
use crate::header::{IpVersion, Layout, Network, Tcp, Transport, Udp, protocol};
use crate::{Burst, Cache, DropReason, Mbuf, checksum};

/// Its length without the count of buffers, which only virtio has.
pub(crate) const HEADER_LEN: usize = 10;

const NEEDS_CHECKSUM: u8 = 1;
const GSO_NONE: u8 = 0;
const GSO_TCP_V4: u8 = 1;
/// Cutting UDP into IP fragments, which Linux no longer asks of any device.
const GSO_UDP_FRAGMENTS: u8 = 3;
const GSO_TCP_V6: u8 = 4;
const GSO_UDP: u8 = 5;
const GSO_ECN: u8 = 0x80;

/// The work that the sender left for a NIC to do.
#[derive(Clone, Copy)]
pub(crate) enum Unfinished {
    Nothing,
    /// The checksum covers all from `start` on, and its field is `field` bytes after that.
    Checksum {
        start: usize,
        field: usize,
    },
    /// The packet whose transport header is at `start` stands for pieces of `size` payload bytes.
    Segmentation {
        start: Option<usize>,
        size: u16,
    },
    Unknown,
}

impl Unfinished {
    #[inline]
    pub(crate) fn read(header: &[u8; HEADER_LEN]) -> Self {
        let half = |at: usize| u16::from_ne_bytes([header[at], header[at + 1]]);
        let start = (header[0] & NEEDS_CHECKSUM != 0).then(|| usize::from(half(6)));
        match (header[1] & !GSO_ECN, start) {
            (GSO_NONE, None) => Self::Nothing,
            (GSO_NONE, Some(start)) => Self::Checksum { start, field: half(8).into() },
            (GSO_UDP_FRAGMENTS, _) => Self::Unknown,
            _ => Self::Segmentation { start, size: half(4) },
        }
    }
}

/// Whether the kernel can finish a frame of `len` bytes. It sums up to the end, so there must be no padding.
pub(crate) fn can_delegate(network: &Network, len: usize) -> bool {
    !network.source_routed
        && network.end == len
        && network.whole_transport().and(network.ports()).is_some()
}

/// Leaves the TCP or UDP checksum of `frame` to the kernel, and the cutting into pieces of `size` too.
/// Returns the header that says so, unless it cannot be said of this frame.
pub(crate) fn delegate(frame: &mut [u8], size: Option<u16>) -> Option<[u8; HEADER_LEN]> {
    let network =
        Layout::parse(frame)?.network.filter(|network| can_delegate(network, frame.len()))?;
    let Transport { protocol, offset, .. } = network.whole_transport()?;
    let (kind, field) = match (protocol, network.version) {
        (protocol::TCP, IpVersion::V4) => (GSO_TCP_V4, offset_of!(Tcp, checksum)),
        (protocol::TCP, IpVersion::V6) => (GSO_TCP_V6, offset_of!(Tcp, checksum)),
        (protocol::UDP, _) => (GSO_UDP, offset_of!(Udp, checksum)),
        _ => return None,
    };
    let [high, low] = (frame.len().checked_sub(offset)? as u16).to_be_bytes();
    let pseudo_header =
        !Sum::of(&frame[network.addresses()]).and(&[0, protocol, high, low]).checksum();
    let start = u16::try_from(offset).ok()?;
    frame
        .get_mut(offset + field..offset + field + 2)?
        .copy_from_slice(&pseudo_header.to_be_bytes());
    if size.is_some() {
        checksum::fill_ip(frame, &network);
    }
    let halves = [0, 0, size.unwrap_or(0), start, field as u16].map(u16::to_ne_bytes);
    let mut header: [u8; HEADER_LEN] = *halves.as_flattened().first_chunk()?;
    (header[0], header[1]) = (NEEDS_CHECKSUM, if size.is_some() { kind } else { GSO_NONE });
    Some(header)
}

/// Why an arrival was not delivered.
pub(crate) enum Setback {
    /// It must be offered again when there is room in the burst.
    NoRoom,
    /// Likewise when the pool has buffers.
    NoBuffer,
    Lost(DropReason),
}

/// The oversized packets that one queue has cut up, and the frames that they became.
#[derive(Default)]
struct Cuts {
    packets: Counter,
    pieces: Counter,
}

/// Those of all the queues that a device has had.
#[derive(Default)]
pub(crate) struct CutTotals {
    live: Vec<Arc<Cuts>>,
    past: [u64; 2],
}

impl CutTotals {
    pub(crate) fn finisher(&mut self, mtu: Mtu) -> Finisher {
        for gone in self.live.extract_if(.., |cuts| Arc::get_mut(cuts).is_some()) {
            self.past = [self.past[0] + gone.packets.get(), self.past[1] + gone.pieces.get()];
        }
        let cuts = Arc::<Cuts>::default();
        self.live.push(Arc::clone(&cuts));
        Finisher { mtu, cutting: None, cuts }
    }

    pub(crate) fn counters(&self) -> Vec<(String, u64)> {
        let [packets, pieces] = self.live.iter().fold(self.past, |[packets, pieces], cuts| {
            [packets + cuts.packets.get(), pieces + cuts.pieces.get()]
        });
        vec![
            ("rx_offloaded_packets".to_owned(), packets),
            ("rx_offloaded_pieces".to_owned(), pieces),
        ]
    }
}

/// Turns one arrival into frames as they would be on a wire, over as many bursts as it takes.
pub(crate) struct Finisher {
    mtu: Mtu,
    cutting: Option<Segmenter>,
    cuts: Arc<Cuts>,
}

impl Finisher {
    /// Appends the frames to `burst`, which has room for one. `touch` sees each first.
    #[inline]
    pub(crate) fn deliver(
        &mut self,
        (bytes, unfinished): (&[u8], Unfinished),
        burst: &mut Burst,
        cache: &mut Cache,
        touch: impl Fn(&mut Mbuf) -> Result<(), Setback>,
    ) -> Result<(), Setback> {
        let partial_checksum = match unfinished {
            Unfinished::Nothing => None,
            Unfinished::Checksum { start, field } => Some((start, field)),
            Unfinished::Segmentation { start, size } => {
                self.begin_cutting(bytes, start, size)?;
                return self.cut(bytes, burst, cache, touch);
            }
            Unfinished::Unknown => return Err(Setback::Lost(DropReason::Malformed)),
        };
        self.check_length(bytes, bytes.len())?;
        let mut packet = cache.alloc_copy(bytes).ok_or(Setback::NoBuffer)?;
        if partial_checksum
            .is_some_and(|(start, field)| !checksum::fill_partial(&mut packet, start, field))
        {
            return Err(Setback::Lost(DropReason::Malformed));
        }
        touch(&mut packet)?;
        burst.push(packet).map_err(|_| Setback::NoRoom)
    }

    /// Gives up the arrival in hand. Returns how many frames it still stood for.
    pub(crate) fn abandon(&mut self) -> usize {
        self.cutting.take().map_or(1, |rest| rest.remaining())
    }

    #[inline(never)]
    fn begin_cutting(
        &mut self,
        bytes: &[u8],
        start: Option<usize>,
        size: u16,
    ) -> Result<(), Setback> {
        if self.cutting.is_none() {
            // In a tunnel, the header to cut at is not the outermost one.
            let segmenter = Segmenter::new(bytes, bytes.len(), size)
                .filter(|segmenter| start.is_none_or(|start| start == segmenter.transport_offset()))
                .ok_or(Setback::Lost(DropReason::Malformed))?;
            self.check_length(bytes, segmenter.longest_piece())?;
            self.cuts.packets.add(1);
            self.cuts.pieces.add(segmenter.remaining() as u64);
            self.cutting = Some(segmenter);
        }
        Ok(())
    }

    #[inline(never)]
    fn cut(
        &mut self,
        bytes: &[u8],
        burst: &mut Burst,
        cache: &mut Cache,
        touch: impl Fn(&mut Mbuf) -> Result<(), Setback>,
    ) -> Result<(), Setback> {
        while let Some(segmenter) =
            self.cutting.as_mut().filter(|segmenter| segmenter.remaining() > 0)
        {
            if burst.room() == 0 {
                return Err(Setback::NoRoom);
            }
            let mut piece = segmenter.next_piece(bytes, cache).ok_or(Setback::NoBuffer)?;
            touch(&mut piece).inspect_err(|_| self.cutting = None)?;
            burst.push(piece).map_err(|_| Setback::NoRoom)?;
        }
        self.cutting = None;
        Ok(())
    }

    #[inline]
    fn check_length(&self, start: &[u8], len: usize) -> Result<(), Setback> {
        self.mtu.objection(start, len).map_or(Ok(()), |reason| Err(Setback::Lost(reason)))
    }
}
