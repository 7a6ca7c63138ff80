//! Eight received frames, or four buffers or packets, at a time in 256-bit registers. Scalar code does what is left.
#![expect(unsafe_code, reason = "reads and writes rings and buffers' metadata through pointers")]
#![allow(
    clippy::wildcard_imports,
    clippy::cast_ptr_alignment,
    reason = "intrinsics, and their unaligned loads"
)]

use std::arch::x86_64::*;

use pollmode_mbuf::Tally;
use pollmode_mbuf::device::Geometry;

use super::{rx, tx};
use crate::driver::barrier;
use crate::driver::shared::BusAddresses;
use crate::drivers::common::card::rx_run::{Handle, RxParams, RxRun};
use crate::drivers::common::card::{DESCRIPTOR_LEN, DONE, END_OF_PACKET, RxRing, TxRing};
use crate::drivers::common::frame::Mtu;
use crate::{Flags, Mbuf, Pool};

const RX_STRIDE: usize = rx::Ring::DESCRIPTOR_LEN;

/// The address of a pool's first byte on the bus, if the CPU has AVX2 and the card sees the pool in one piece.
fn bus_start(addresses: &BusAddresses) -> Option<u64> {
    addresses.start_if_contiguous().filter(|_| is_x86_feature_detected!("avx2"))
}

/// A receive queue's constants. Having them shows that the CPU has AVX2.
pub(super) struct RxLanes {
    shortest: u32,
    longest: u32,
    headroom: u32,
    heads: u64,
    stride: u64,
    first_frame: u64,
}

impl RxLanes {
    pub(super) fn new(params: &RxParams) -> Option<Self> {
        let plain = params.plain.range();
        Some(Self {
            shortest: plain.start as u32,
            longest: plain.end as u32 - 1,
            headroom: params.headroom.into(),
            heads: params.geometry.heads as u64,
            stride: params.geometry.stride as u64,
            first_frame: bus_start(&params.addresses)? + u64::from(params.headroom),
        })
    }
}

/// A transmit queue's constants, likewise.
pub(super) struct TxLanes {
    /// The bounds of each 16-bit part of a packet's length, offset and flags.
    least: u64,
    most: u64,
    pool: [u64; 2],
    to_bus: u64,
}

impl TxLanes {
    pub(super) fn new(pool: &Pool, addresses: &BusAddresses, mtu: Mtu) -> Option<Self> {
        let start = pool.region().base().addr().get() as u64;
        let longest = mtu.plain(rx::LEN_MASK as usize).range().end as u64 - 1;
        Some(Self {
            least: tx::Ring::SHORTEST_FRAME as u64,
            most: longest | !0xffff,
            pool: [start, start + pool.region().size() as u64 - 1],
            to_bus: bus_start(addresses)?.wrapping_sub(start),
        })
    }
}

#[inline]
#[target_feature(enable = "avx2")]
fn words(value: u32) -> __m256i {
    _mm256_set1_epi32(value.cast_signed())
}

#[inline]
#[target_feature(enable = "avx2")]
fn quads(value: u64) -> __m256i {
    _mm256_set1_epi64x(value.cast_signed())
}

/// All ones in each word whose bits under `mask` are `bits`.
#[inline]
#[target_feature(enable = "avx2")]
fn has(vector: __m256i, mask: u32, bits: u32) -> __m256i {
    _mm256_cmpeq_epi32(_mm256_and_si256(vector, words(mask)), words(bits))
}

/// All ones in each word from `least` to `most`.
#[inline]
#[target_feature(enable = "avx2")]
fn is_within(vector: __m256i, least: u32, most: u32) -> __m256i {
    let clamped = _mm256_min_epu32(_mm256_max_epu32(vector, words(least)), words(most));
    _mm256_cmpeq_epi32(vector, clamped)
}

/// Swaps rows and columns, in each half.
#[inline]
#[target_feature(enable = "avx2")]
fn transpose([a, b, c, d]: [__m256i; 4]) -> [__m256i; 4] {
    let (low, high) = (
        [_mm256_unpacklo_epi32(a, b), _mm256_unpacklo_epi32(c, d)],
        [_mm256_unpackhi_epi32(a, b), _mm256_unpackhi_epi32(c, d)],
    );
    [
        _mm256_unpacklo_epi64(low[0], low[1]),
        _mm256_unpackhi_epi64(low[0], low[1]),
        _mm256_unpacklo_epi64(high[0], high[1]),
        _mm256_unpackhi_epi64(high[0], high[1]),
    ]
}

/// What [`rx::decode`] makes of the two halves of eight descriptors' second words.
#[inline]
#[target_feature(enable = "avx2")]
fn flags_of(status: __m256i, rest: __m256i) -> __m256i {
    const { assert!(rx::TYPE_SHIFT == 30) };
    let kind = _mm256_or_si256(_mm256_srli_epi32::<30>(status), _mm256_slli_epi32::<2>(rest));
    let kind = _mm256_and_si256(kind, words(0xff));
    let is_ipv4 = is_within(kind, rx::IPV4_TYPES[0].into(), rx::IPV4_TYPES[1].into());
    let [over_v4, over_v6] = rx::UDP_TYPES;
    let has_ports = _mm256_or_si256(
        has(_mm256_sub_epi32(kind, words(over_v4.into())), !2, 0),
        has(_mm256_sub_epi32(kind, words(over_v6.into())), !2, 0),
    );
    let mut flags = _mm256_setzero_si256();
    for (flag, holds) in [
        (Flags::HASH, has(status, rx::HASHED, rx::HASHED)),
        (Flags::VLAN_STRIPPED, has(status, rx::TAG_STRIPPED, rx::TAG_STRIPPED)),
        (Flags::IP_CHECKSUM_GOOD, _mm256_and_si256(is_ipv4, has(status, rx::IP_BITS, rx::CHECKED))),
        (
            Flags::L4_CHECKSUM_GOOD,
            _mm256_and_si256(has_ports, has(status, rx::L4_BITS, rx::CHECKED)),
        ),
    ] {
        flags = _mm256_or_si256(flags, _mm256_and_si256(holds, words(flag.bits().into())));
    }
    flags
}

/// [`rx_run::describe`](crate::drivers::common::card::rx_run::describe), for whole groups of eight.
///
/// # Safety
/// As for that.
#[target_feature(enable = "avx2")]
pub(super) unsafe fn describe(lanes: &RxLanes, mut run: RxRun, most: usize) -> (usize, Tally) {
    const WHOLE: u32 = (DONE | END_OF_PACKET) as u32;
    let (mut count, mut bytes, mut union) = (0, words(0), words(0));
    // SAFETY: the caller's promise. The card writes in order, so once the eighth is done the others no longer change.
    // A plain length ends within its buffer, whose metadata begins with a `Head`.
    unsafe {
        while count + 8 <= most && run.skip::<rx::Ring>(7).word(1).read_volatile() & DONE != 0 {
            barrier::from_device();
            let mut rows = [words(0); 4];
            for (nth, row) in rows.iter_mut().enumerate() {
                let low = run.descriptors.add(nth * RX_STRIDE);
                *row = _mm256_loadu2_m128i(low.add(4 * RX_STRIDE).cast(), low.cast());
            }
            let [tag, hash, status, rest] = transpose(rows);
            const { assert!(rx::LEN_SHIFT == 32 + 6) };
            let len = _mm256_and_si256(_mm256_srli_epi32::<6>(rest), words(rx::LEN_MASK));
            let is_plain = _mm256_and_si256(
                has(status, WHOLE | rx::FRAME_ERROR | rx::OVERSIZE, WHOLE),
                is_within(len, lanes.shortest, lanes.longest),
            );
            if _mm256_movemask_epi8(is_plain) != -1 {
                break;
            }
            let flags = flags_of(status, rest);
            (bytes, union) = (_mm256_add_epi32(bytes, len), _mm256_or_si256(union, flags));
            let descriptions = transpose([
                _mm256_or_si256(len, words(lanes.headroom << 16)),
                _mm256_blend_epi16::<0b1010_1010>(flags, tag),
                hash,
                words(0),
            ]);
            for (nth, &pair) in descriptions.iter().enumerate() {
                let (low, high) = (run.posted.add(nth).read(), run.posted.add(nth + 4).read());
                _mm256_storeu2_m128i(
                    (&raw mut (*high).description).cast(),
                    (&raw mut (*low).description).cast(),
                    pair,
                );
            }
            (run, count) = (run.skip::<rx::Ring>(8), count + 8);
        }
    }
    // SAFETY: any 32 bytes are eight words.
    let [bytes, union] =
        unsafe { std::mem::transmute::<[__m256i; 2], [[u32; 8]; 2]>([bytes, union]) };
    let flags = Flags::from_bits_retain(union.into_iter().fold(0, |all, flags| all | flags) as u16);
    (count, Tally { bytes: bytes.into_iter().fold(0, u32::wrapping_add) as usize, flags })
}

/// [`rx_run::post`](crate::drivers::common::card::rx_run::post), for whole groups of four. Returns how many that are.
///
/// # Safety
/// As for that.
#[target_feature(enable = "avx2")]
pub(super) unsafe fn post(
    lanes: &RxLanes,
    run: RxRun,
    fresh: *const Handle,
    count: usize,
) -> usize {
    let [heads, stride, first_frame] =
        [quads(lanes.heads), quads(lanes.stride), quads(lanes.first_frame)];
    for group in 0..count / 4 {
        let run = run.skip::<rx::Ring>(4 * group);
        // SAFETY: the caller's promise.
        unsafe {
            let handles = _mm256_loadu_si256(fresh.add(4 * group).cast());
            _mm256_storeu_si256(run.posted.cast(), handles);
            let index =
                _mm256_srli_epi64::<{ Geometry::HEAD_SHIFT }>(_mm256_sub_epi64(handles, heads));
            let addresses = _mm256_add_epi64(_mm256_mul_epu32(index, stride), first_frame);
            let at = |nth: usize| run.descriptors.add(nth * RX_STRIDE).cast();
            _mm256_storeu2_m128i(at(2), at(0), _mm256_unpacklo_epi64(addresses, quads(0)));
            _mm256_storeu2_m128i(at(3), at(1), _mm256_unpackhi_epi64(addresses, quads(0)));
        }
    }
    count - count % 4
}

/// [`TxRing::describe_run`], for whole groups of four.
///
/// # Safety
/// There is a descriptor for each packet.
#[target_feature(enable = "avx2")]
pub(super) unsafe fn send(lanes: &TxLanes, packets: &[Mbuf], descriptors: *mut u8) -> usize {
    let unusual = quads(u64::from((Flags::OFFLOADS | Flags::CHAINED).bits()) << 32);
    let [least, most, to_bus] = [quads(lanes.least), quads(lanes.most), quads(lanes.to_bus)];
    let [first, last] = [quads(lanes.pool[0]), quads(lanes.pool[1])];
    let mut count = 0;
    for group in packets.as_chunks::<4>().0 {
        // SAFETY: a packet is a pointer to a `Head`, which begins with its buffer, length, offset and flags.
        let (even, odd) = unsafe {
            let heads = group.as_ptr().cast::<*const __m128i>();
            (
                _mm256_loadu2_m128i(*heads.add(2), *heads),
                _mm256_loadu2_m128i(*heads.add(3), *heads.add(1)),
            )
        };
        let (buffer, state) = (_mm256_unpacklo_epi64(even, odd), _mm256_unpackhi_epi64(even, odd));
        let outside = _mm256_or_si256(
            _mm256_or_si256(_mm256_subs_epu16(least, state), _mm256_subs_epu16(state, most)),
            _mm256_or_si256(_mm256_cmpgt_epi64(first, buffer), _mm256_cmpgt_epi64(buffer, last)),
        );
        let wrong = _mm256_or_si256(outside, _mm256_and_si256(state, unusual));
        if _mm256_testz_si256(wrong, wrong) == 0 {
            break;
        }
        let offset = _mm256_and_si256(_mm256_srli_epi64::<16>(state), quads(0xffff));
        let address = _mm256_add_epi64(_mm256_add_epi64(buffer, to_bus), offset);
        const { assert!(tx::LEN_SHIFT == 34) };
        let len = _mm256_slli_epi64::<34>(_mm256_and_si256(state, quads(0xffff)));
        let commands = _mm256_or_si256(len, quads(tx::ADD_CRC | tx::END_OF_PACKET));
        let (even, odd) =
            (_mm256_unpacklo_epi64(address, commands), _mm256_unpackhi_epi64(address, commands));
        // SAFETY: the caller's promise.
        unsafe {
            let out = descriptors.add(count * DESCRIPTOR_LEN).cast::<__m256i>();
            _mm256_storeu_si256(out, _mm256_permute2x128_si256::<0x20>(even, odd));
            _mm256_storeu_si256(out.add(1), _mm256_permute2x128_si256::<0x31>(even, odd));
        }
        count += 4;
    }
    count
}

#[cfg(test)]
mod tests {
    use pollmode_mbuf::device::{Head, RxMetadata};

    use super::*;
    use crate::{Caches, Hugepages, PoolConfig};

    const BUS: u64 = 1 << 32;

    #[test]
    fn received_frames_are_described_as_scalar_code_does() {
        if !is_x86_feature_detected!("avx2") {
            return;
        }
        let lanes = RxLanes {
            shortest: 14,
            longest: 1514,
            headroom: 128,
            heads: 0,
            stride: 0,
            first_frame: 0,
        };
        let (mut rng, mut described) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..20_000 {
            // Most are plain, or no group would be.
            let mut ring: [[u64; 4]; 16] = std::array::from_fn(|_| {
                let len = if rng.u8(..40) == 0 {
                    rng.choice([0, 13, 1515, 0x3fff]).unwrap()
                } else {
                    rng.u64(14..=1514)
                };
                let rare = if rng.u8(..40) == 0 { rng.u64(..) } else { 0 };
                let errors = u64::from(rx::FRAME_ERROR | rx::OVERSIZE);
                let bits = (rng.u64(..) & rng.u64(..) & !errors | DONE | END_OF_PACKET) ^ rare;
                let kind = rng.choice([rng.clone().u64(..256), 22, 24, 26, 28, 90, 92]).unwrap();
                let status = bits & 0x3fff_ffff | kind << rx::TYPE_SHIFT | len << rx::LEN_SHIFT;
                [rng.u64(..), status | rng.u64(..) << 52, 0, 0]
            });
            let mut heads =
                [Head { buffer: std::ptr::null_mut(), description: RxMetadata::default() }; 16];
            let mut posted = heads.each_mut().map(std::ptr::from_mut);
            let run = RxRun { descriptors: ring.as_mut_ptr().cast(), posted: posted.as_mut_ptr() };
            // SAFETY: both arrays have 16 entries, and the CPU has AVX2.
            let (count, tally) = unsafe { describe(&lanes, run, 16) };

            let scalar = ring.iter().map_while(|&[first, second, ..]| {
                let said = rx::decode([first, second]);
                let is_plain = second & 3 == 3
                    && said.damage.is_none()
                    && (14..=1514).contains(&said.metadata.len);
                is_plain.then_some(RxMetadata { offset: 128, ..said.metadata })
            });
            let mut expected: Vec<_> = scalar.collect();
            expected.truncate(expected.len() / 8 * 8);
            assert_eq!(
                heads[..count].iter().map(|head| head.description).collect::<Vec<_>>(),
                expected
            );
            assert_eq!(tally.bytes, expected.iter().map(|it| usize::from(it.len)).sum::<usize>());
            assert_eq!(tally.flags, expected.iter().map(|it| it.flags).collect());
            described += count;
        }
        assert!(described > 100_000);
    }

    #[test]
    fn only_plain_packets_of_the_pool_get_descriptors() {
        let [own, foreign] = [(); 2].map(|()| {
            let mut config = PoolConfig::new(64);
            config.placement.hugepages = Hugepages::Never;
            Pool::new(config).unwrap()
        });
        let Some(lanes) = TxLanes::new(&own, &BusAddresses::starting_at(BUS), Mtu(Some(1500)))
        else {
            return;
        };
        let mut caches = Caches::new([&own, &foreign]);
        let mut packet = |pool: &Pool, len: usize| caches.of(pool).alloc(len).unwrap();
        let (mut asking, mut chained) = (packet(&own, 60), packet(&own, 60));
        asking.insert_flags(Flags::FILL_L4_CHECKSUM);
        chained.chain(packet(&own, 60)).unwrap();
        for (place, odd) in (4..8).cycle().zip([
            packet(&own, 16),
            packet(&own, 1515),
            packet(&foreign, 60),
            asking,
            chained,
        ]) {
            let mut packets: Vec<_> =
                [17, 60, 1000, 1514, 60, 60, 60].map(|len| packet(&own, len)).into();
            packets.insert(place, odd);
            let mut ring = [[0_u64; 2]; 8];
            // SAFETY: there are eight descriptors, and the lanes show that the CPU has AVX2.
            assert_eq!(unsafe { send(&lanes, &packets, ring.as_mut_ptr().cast()) }, 4);
            for (packet, descriptor) in packets.iter().zip(ring).take(4) {
                let offset = packet.data().as_ptr().addr() - own.region().base().addr().get();
                assert_eq!(descriptor, [BUS + offset as u64, (packet.len() as u64) << 34 | 0x50]);
            }
        }
    }
}
