//! Parses eight packets at a time: TCP or UDP, straight after an IPv4 or IPv6 header, behind at most one tag.
//!
//! The same four bytes of each packet are moved into one vector, so each check is made once for all eight.
#![expect(unsafe_code, reason = "vector loads, and code for a detected CPU feature")]

#[allow(clippy::wildcard_imports, reason = "it uses some thirty of them")]
use std::arch::x86_64::*;

use zerocopy::transmute;

use super::{LANES, PackedLayout, ParseResults};
use crate::header::{FlowKey, ether_type, protocol};
use crate::{Flags, Mbuf};

/// The bytes that are read of each buffer: a tag, and the headers up to the length of TCP's behind IPv6.
/// Those past the packet's end decide nothing, since a packet that short fails the check of its length.
const SPAN: usize = TAG + 70;
const TAG: usize = 4;
/// The packets whose headers are asked for before any is read.
const BATCH: usize = 4 * LANES;

/// It stands in for a packet that this pass cannot take, and for those after the last.
static NO_FRAME: [u8; SPAN] = [0; SPAN];

/// Does what [`ParseResults::fill`] does, if the CPU can.
#[inline]
pub(super) fn fill(results: &mut ParseResults, first: usize, packets: &mut [Mbuf]) -> bool {
    let is_supported = is_x86_feature_detected!("avx2");
    if is_supported {
        // SAFETY: the CPU has AVX2.
        unsafe { fill_batches(results, first, packets) };
    }
    is_supported
}

#[target_feature(enable = "avx2")]
fn fill_batches(results: &mut ParseResults, first: usize, packets: &mut [Mbuf]) {
    for (first, batch) in (first..).step_by(BATCH).zip(packets.chunks_mut(BATCH)) {
        let (mut frames, mut states) = ([&NO_FRAME; BATCH], [0_u32; BATCH]);
        for ((packet, frame), state) in batch.iter().zip(&mut frames).zip(&mut states) {
            if let Some(start) = packet.buffer_from_start() {
                crate::prefetch(start);
                *frame = start;
                *state = packet.data().len() as u32 | u32::from(packet.flags().bits()) << 16;
            }
        }
        let groups = frames.as_chunks().0.iter().zip(states.as_chunks::<LANES>().0);
        let mut others = u32::MAX >> (BATCH - batch.len());
        for (start, (frames, states)) in (0..batch.len()).step_by(LANES).zip(groups) {
            others &= !(fill_group(results, first + start, frames, transmute!(*states)) << start);
        }
        for nth in set_bits(others) {
            results.fill_row(first + nth, &mut batch[nth]);
        }
    }
}

/// Eight frames. The headers of each that is tagged are read a tag further on.
#[derive(Clone, Copy)]
struct Group<'a>([&'a [u8; SPAN - TAG]; LANES]);

impl<'a> Group<'a> {
    #[inline(always)]
    fn new(frames: &[&'a [u8; SPAN]; LANES], tagged: u32) -> Self {
        Self(std::array::from_fn(|lane| {
            let frame = frames[lane];
            let start =
                if tagged & 1 << lane == 0 { frame.first_chunk() } else { frame.last_chunk() };
            start.expect("it is shorter")
        }))
    }

    /// The four little-endian words from byte `AT` on.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn words<const AT: usize>(&self) -> [__m256i; 4] {
        let pair =
            |lane: usize| _mm256_set_m128i(load::<AT>(self.0[lane + 4]), load::<AT>(self.0[lane]));
        let (a, b, c, d) = (pair(0), pair(1), pair(2), pair(3));
        let low = (_mm256_unpacklo_epi32(a, b), _mm256_unpacklo_epi32(c, d));
        let high = (_mm256_unpackhi_epi32(a, b), _mm256_unpackhi_epi32(c, d));
        [
            _mm256_unpacklo_epi64(low.0, low.1),
            _mm256_unpackhi_epi64(low.0, low.1),
            _mm256_unpacklo_epi64(high.0, high.1),
            _mm256_unpackhi_epi64(high.0, high.1),
        ]
    }
}

/// What one IP version's checks found. Only the lanes in `is_valid` mean anything.
struct Found {
    is_valid: __m256i,
    /// As in [`PackedLayout`], but counted from the IP header.
    network: __m256i,
    end: __m256i,
}

/// Fills in eight rows from `row` on, and returns a bit for each that is right. `states` has each length, and above
/// it the flags.
#[inline]
#[target_feature(enable = "avx2")]
fn fill_group(
    results: &mut ParseResults,
    row: usize,
    frames: &[&[u8; SPAN]; LANES],
    states: __m256i,
) -> u32 {
    let mut group = Group::new(frames, 0);
    let mut words = group.words::<12>();
    let is_tagged = has_type(words[0], ether_type::VLAN, 0, 0);
    if lanes(is_tagged) != 0 {
        group = Group::new(frames, lanes(is_tagged));
        words = group.words::<12>();
    }
    let link_len = _mm256_add_epi32(all(14), _mm256_and_si256(is_tagged, all(TAG as u32)));
    let room = _mm256_sub_epi32(low_half(states), link_len);
    let is_whole = is(states, u32::from((Flags::CHAINED | Flags::SEGMENT).bits()) << 16, 0);
    let is_ipv4 = _mm256_and_si256(is_whole, has_type(words[0], ether_type::IPV4, 0xff, 0x45));
    let is_ipv6 = _mm256_and_si256(is_whole, has_type(words[0], ether_type::IPV6, 0xf0, 0x60));

    let keys: &mut [FlowKey; LANES] = rows(&mut results.keys, row);
    let mut found = Found { is_valid: all(0), network: all(0), end: all(0) };
    if lanes(is_ipv4) != 0 {
        found = check_ipv4(&group, words, room, states);
        found.is_valid = _mm256_and_si256(found.is_valid, is_ipv4);
        for (key, frame) in keys.iter_mut().zip(group.0) {
            *key = ipv4_key(frame);
        }
    }
    if lanes(is_ipv6) != 0 {
        let ipv6 = check_ipv6(&group, words, room);
        let merge = |old, new| _mm256_blendv_epi8(old, new, is_ipv6);
        found = Found {
            is_valid: merge(found.is_valid, ipv6.is_valid),
            network: merge(found.network, ipv6.network),
            end: merge(found.end, ipv6.end),
        };
        for lane in set_bits(lanes(is_ipv6)) {
            keys[lane % LANES] = ipv6_key(group.0[lane % LANES]);
        }
    }
    let offset = _mm256_slli_epi32::<16>(link_len);
    *rows(&mut results.links, row) = to_array(_mm256_or_si256(first_be16(words[0]), offset));
    *rows(&mut results.networks, row) = to_array(_mm256_add_epi32(found.network, offset));
    *rows(&mut results.ends, row) = to_array(_mm256_add_epi32(found.end, link_len));
    lanes(found.is_valid)
}

/// `room` is what each frame has after its link's header.
#[inline]
#[target_feature(enable = "avx2")]
fn check_ipv4(group: &Group<'_>, words: [__m256i; 4], room: __m256i, states: __m256i) -> Found {
    let [version, length, fragment, checksum] = words;
    let [source_port, udp_len, _, tcp_len] = group.words::<32>();
    let protocol = _mm256_srli_epi32::<24>(fragment);
    let mut found = check_transport(
        (PackedLayout::IPV4, 20),
        protocol,
        (_mm256_sub_epi32(first_be16(length), all(20)), room),
        (second_be16(udp_len), _mm256_srli_epi32::<16>(tcp_len)),
    );
    found.is_valid = _mm256_and_si256(found.is_valid, is(fragment, 0xff3f, 0));

    let needs_sum = is(states, u32::from(PackedLayout::VOUCHED.bits()) << 16, 0);
    if lanes(needs_sum) != 0 {
        let fold = |word| _mm256_add_epi32(low_half(word), _mm256_srli_epi32::<16>(word));
        let mut sum = _mm256_add_epi32(_mm256_srli_epi32::<16>(version), low_half(source_port));
        for word in [length, fragment, checksum, group.words::<28>()[0]] {
            sum = _mm256_add_epi32(sum, fold(word));
        }
        // A sum of ten words that is a multiple of 0xffff becomes just that in one fold.
        let is_bad = _mm256_andnot_si256(_mm256_cmpeq_epi32(fold(sum), all(0xffff)), needs_sum);
        let bit = _mm256_and_si256(is_bad, all(PackedLayout::BAD_CHECKSUM));
        found.network = _mm256_or_si256(found.network, bit);
    }
    found
}

#[inline]
#[target_feature(enable = "avx2")]
fn check_ipv6(group: &Group<'_>, words: [__m256i; 4], room: __m256i) -> Found {
    let ([_, length, next_header, _], [_, udp_len, _, tcp_len]) = (words, group.words::<54>());
    check_transport(
        (PackedLayout::IPV6, 40),
        _mm256_and_si256(next_header, all(0xff)),
        (second_be16(length), room),
        (first_be16(udp_len), tcp_len),
    )
}

/// Checks that IP's payload is within the frame, and TCP's header or UDP's datagram within that. The low byte of
/// `tcp_len` is TCP's data offset.
#[inline]
#[target_feature(enable = "avx2")]
fn check_transport(
    (version, ip_len): (u32, u32),
    protocol: __m256i,
    (payload_len, room): (__m256i, __m256i),
    (udp_len, tcp_len): (__m256i, __m256i),
) -> Found {
    let is_udp = _mm256_cmpeq_epi32(protocol, all(protocol::UDP.into()));
    let is_tcp = _mm256_cmpeq_epi32(protocol, all(protocol::TCP.into()));
    let by_protocol = |udp, tcp| _mm256_blendv_epi8(tcp, udp, is_udp);
    let declared =
        by_protocol(udp_len, _mm256_and_si256(_mm256_srli_epi32::<2>(tcp_len), all(0x3c)));
    let is_wrong = _mm256_or_si256(
        _mm256_cmpgt_epi32(_mm256_add_epi32(payload_len, all(ip_len)), room),
        _mm256_or_si256(
            _mm256_cmpgt_epi32(declared, payload_len),
            _mm256_cmpgt_epi32(by_protocol(all(8), all(20)), declared),
        ),
    );
    Found {
        is_valid: _mm256_andnot_si256(is_wrong, _mm256_or_si256(is_udp, is_tcp)),
        network: _mm256_or_si256(_mm256_slli_epi32::<8>(protocol), all(ip_len << 16 | version)),
        end: _mm256_add_epi32(by_protocol(udp_len, payload_len), all(ip_len)),
    }
}

#[inline]
#[target_feature(enable = "avx2")]
fn ipv4_key(frame: &[u8; SPAN - TAG]) -> FlowKey {
    // From the TTL to the ports. In a shuffle, an index of -1 gives zero.
    let fields = load::<22>(frame);
    let addresses = _mm256_shuffle_epi8(
        _mm256_broadcastsi128_si256(fields),
        _mm256_setr_epi32(0x0706_0504, -1, -1, -1, 0x0b0a_0908, -1, -1, -1),
    );
    let rest = _mm_shuffle_epi8(fields, _mm_setr_epi32(0x0f0e_0d0c, -0xff, -1, -1));
    let rest = _mm_or_si128(rest, _mm_setr_epi32(0, i32::from(FlowKey::IPV4) << 8, 0, 0));
    let [a, b, c, d]: [i64; 4] = transmute!(addresses);
    transmute!([a, b, c, d, _mm_cvtsi128_si64(rest)])
}

#[inline(always)]
fn ipv6_key(frame: &[u8; SPAN - TAG]) -> FlowKey {
    FlowKey {
        source: bytes(frame, 22),
        destination: bytes(frame, 38),
        ports: bytes(frame, 54),
        protocol: frame[20],
        family: FlowKey::IPV6,
        zero: [0; 2],
    }
}

/// The lanes whose first two bytes are `ether_type`, and whose third is `version` under `mask`.
#[inline]
#[target_feature(enable = "avx2")]
fn has_type(word: __m256i, ether_type: u16, mask: u32, version: u32) -> __m256i {
    is(word, mask << 16 | 0xffff, version << 16 | u32::from(ether_type.swap_bytes()))
}

#[inline]
#[target_feature(enable = "avx2")]
fn is(word: __m256i, mask: u32, value: u32) -> __m256i {
    _mm256_cmpeq_epi32(_mm256_and_si256(word, all(mask)), all(value))
}

#[inline]
#[target_feature(enable = "avx2")]
fn first_be16(word: __m256i) -> __m256i {
    const ORDER: [u32; 4] = [0x8080_0001, 0x8080_0405, 0x8080_0809, 0x8080_0c0d];
    _mm256_shuffle_epi8(word, transmute!([ORDER; 2]))
}

#[inline]
#[target_feature(enable = "avx2")]
fn second_be16(word: __m256i) -> __m256i {
    const ORDER: [u32; 4] = [0x8080_0203, 0x8080_0607, 0x8080_0a0b, 0x8080_0e0f];
    _mm256_shuffle_epi8(word, transmute!([ORDER; 2]))
}

#[inline]
#[target_feature(enable = "avx2")]
fn low_half(word: __m256i) -> __m256i {
    _mm256_and_si256(word, all(0xffff))
}

#[inline]
#[target_feature(enable = "avx2")]
fn all(value: u32) -> __m256i {
    _mm256_set1_epi32(value.cast_signed())
}

/// A bit for each lane that a comparison found true.
#[inline]
#[target_feature(enable = "avx2")]
fn lanes(truths: __m256i) -> u32 {
    _mm256_movemask_ps(_mm256_castsi256_ps(truths)).cast_unsigned()
}

#[inline(always)]
fn load<const AT: usize>(frame: &[u8; SPAN - TAG]) -> __m128i {
    const { assert!(AT + 16 <= SPAN - TAG) };
    // SAFETY: those 16 bytes are within `frame`.
    unsafe { _mm_loadu_si128(frame.as_ptr().add(AT).cast()) }
}

#[inline(always)]
fn bytes<const N: usize>(frame: &[u8; SPAN - TAG], at: usize) -> [u8; N] {
    *frame[at..].first_chunk().expect("it is within the span")
}

#[inline(always)]
fn to_array(vector: __m256i) -> [u32; LANES] {
    transmute!(vector)
}

#[inline(always)]
fn rows<T>(column: &mut [T], first: usize) -> &mut [T; LANES] {
    column[first..].first_chunk_mut().expect("there is a group of spare rows")
}

#[inline(always)]
fn set_bits(mut bits: u32) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lowest = (bits != 0).then(|| bits.trailing_zeros() as usize);
        bits &= bits.wrapping_sub(1);
        lowest
    })
}
