//! The rings' bytes, against what Debian's `mlx5dv.h` makes of the same values.
#![expect(unsafe_code, reason = "runs the kernels on memory of its own")]

use std::mem::offset_of;

use pollmode_mbuf::Flags;
use pollmode_mbuf::device::{Head, RxMetadata};
use pollmode_testbed::peer::{Random, ask, hex};
use pollmode_testbed::{frames, require};

use super::devx::Uar;
use super::dv::{ClockInfo, Cq, CqAttributes, Description, Pd, Qp, Rwq};
use super::kernels::{Kernels, Scalar, TxParams};
use super::layout::{
    Block, Cqe, CqeFormat, Framing, L2_HEADER, NO_MORE_BUFFERS, SIGNAL, data_segment,
};
use super::{completions, devx, dv, layout};
use crate::{DevxRings, Syndromes};

#[test]
fn structs_and_constants_are_those_of_the_header() {
    let answer = require!(ask("mlx5dv", "", &["layout".to_owned()])).remove(0);
    let mut theirs: Vec<_> =
        answer.split_whitespace().map(|pair| pair.split_once('=').unwrap()).collect();
    let syndromes =
        theirs.split_off(theirs.iter().position(|(name, _)| name.contains("SYNDROME")).unwrap());
    let positions = [dv::OF_PAIR, dv::OF_COMPLETIONS, dv::OF_WORK_QUEUE, dv::OF_DOMAIN];
    #[rustfmt::skip]
    let ours = [
        &[size_of::<Qp>(), offset_of!(Qp, record), offset_of!(Qp, send.start), offset_of!(Qp, send.count), offset_of!(Qp, send.stride)][..],
        &[offset_of!(Qp, receive.start), offset_of!(Qp, doorbell), offset_of!(Qp, doorbell_size), offset_of!(Qp, mask)],
        &[size_of::<Cq>(), offset_of!(Cq, start), offset_of!(Cq, record), offset_of!(Cq, count), offset_of!(Cq, stride)],
        &[offset_of!(Cq, uar), offset_of!(Cq, number)],
        &[size_of::<Rwq>(), offset_of!(Rwq, start), offset_of!(Rwq, record), offset_of!(Rwq, count), offset_of!(Rwq, stride)],
        &[size_of::<Pd>(), offset_of!(Pd, number), size_of::<ClockInfo>(), offset_of!(ClockInfo, multiplier), offset_of!(ClockInfo, mask)],
        &positions.map(|position| position * size_of::<[usize; 2]>()),
        &positions.map(|position| 1 << position),
        &[offset_of!(Uar, doorbell), offset_of!(Uar, page), devx::WITH_DEVX.flags as usize],
        &[0, dv::SEND_RECORD, completions::ARM_REGISTER, 0, u32::from_be_bytes(NO_MORE_BUFFERS.as_chunks().0[1]) as usize, size_of::<Block>()],
        &[Cqe::SENT, Cqe::RECEIVED, Cqe::SEND_ERROR, Cqe::RECEIVE_ERROR, Cqe::INVALID].map(usize::from),
        &[offset_of!(Description, flags), offset_of!(Description, mask), offset_of!(Description, longest_session), offset_of!(Description, mini_cqe_formats)],
        &[dv::ENHANCED_MULTI_PACKET as usize, dv::WITH_COMPRESSION as usize, dv::HASH_FORMAT.into()],
        &[size_of::<CqAttributes>(), offset_of!(CqAttributes, mini_cqe_format), offset_of!(CqAttributes, entry_size)],
        &[dv::COMPRESSING.mask as usize & 1, dv::COMPRESSING.mask as usize & !1, layout::SEGMENT.into(), layout::INLINE as usize],
    ].concat();
    assert_eq!(ours.len(), theirs.len());
    for (ours, (name, theirs)) in ours.into_iter().zip(theirs) {
        assert_eq!(ours.to_string(), theirs, "{name}");
    }

    let names = "length operation protection flushed remote_invalid_request remote_access remote_operation retries rnr_retries";
    for ((_, code), name) in syndromes.into_iter().zip(names.split(' ')) {
        let counts = Syndromes::default();
        counts.record(code.parse().unwrap());
        assert!(
            counts.counts().filter(|(_, count)| *count > 0).eq([(format!("cqe_error_{name}"), 1)])
        );
    }
}

#[test]
fn requests_are_those_of_the_headers_setters() {
    let (mut random, mut questions, mut ours) = (Random(0), Vec::new(), Vec::new());
    for framing in [Framing::Connection, Framing::Ethernet, Framing::InlineHeader].repeat(500) {
        let (pair, position, key) =
            (random.bits(24) as u32, random.bits(20) as usize, random.bits(32) as u32);
        let (signals, sums, mut frame) = (random.bits(1), random.bits(1), frames::noise(key, 200));
        let header: [u8; L2_HEADER] = frame[..L2_HEADER].try_into().unwrap();
        let mut question = |signals, sums, segments: &[(usize, usize)]| {
            let inlined =
                if framing == Framing::Connection { -1 } else { framing.inlined().cast_signed() };
            let list: Vec<_> =
                segments.iter().map(|(address, len)| format!("{address} {len}")).collect();
            questions.push(format!(
                "send {inlined} {pair} {position} {signals} {sums} {key} {} {} {}",
                hex(&header),
                list.len(),
                list.join(" ")
            ));
        };

        // As the general path puts one together.
        let segments: Vec<_> = (0..random.bits(3))
            .map(|_| (random.bits(64) as usize, random.bits(16) as usize))
            .collect();
        let mut first = framing.begin(pair, position, segments.len(), &header, sums == 1);
        first.0[0][SIGNAL.0] = SIGNAL.1 * signals as u8;
        let data = segments.iter().map(|&(address, len)| data_segment(address, len, key));
        ours.push(hex(first.0[..framing.units()]
            .iter()
            .copied()
            .chain(data)
            .collect::<Vec<_>>()
            .as_flattened()));
        question(signals, sums, &segments);

        // As a kernel does. The vector one is compared with this one.
        let (start, mut block) = (frame.as_mut_ptr(), Block([[0xff; 16]; 4]));
        let mut head =
            Head { buffer: start, description: RxMetadata { len: 200, ..RxMetadata::default() } };
        let writing = TxParams::new(framing, pair, key, start.addr()..start.addr() + 200, 1..201);
        // SAFETY: each array has one entry, and the packet is alive.
        let written = unsafe {
            Scalar::write(
                &writing,
                &&raw mut head,
                &mut std::ptr::null_mut(),
                &raw mut block,
                position,
                1,
            )
        };
        ours.push(hex(block.0[..framing.units() + written].as_flattened()));
        question(0, 0, &[(start.addr() + framing.inlined(), 200 - framing.inlined())]);
    }
    for ((ours, theirs), question) in
        ours.iter().zip(require!(ask("mlx5dv", "", &questions))).zip(&questions)
    {
        assert_eq!(*ours, theirs, "{question}");
    }
}

/// The header has no name for the hash or its type. Their offsets are DPDK's, from `devx-vectors.json`.
#[test]
fn completions_read_as_through_the_headers_structs() {
    let entries: Vec<_> =
        (0..3000).map(|seed| Cqe(frames::noise(seed, 64).try_into().unwrap())).collect();
    let questions: Vec<_> = entries.iter().map(|entry| format!("cqe {}", hex(&entry.0))).collect();
    for (entry, answer) in entries.iter().zip(require!(ask("mlx5dv", "", &questions))) {
        let fields: Vec<u64> = answer.split(' ').map(|field| field.parse().unwrap()).collect();
        let [opcode, format, syndrome, ref rest @ ..] = fields[..] else { panic!("{answer}") };
        let RxMetadata { flags, vlan, mark, .. } =
            entry.describe(CqeFormat { headroom: 0, room: 0, valid_flags: Flags::all() });
        let [stripped, ip, transport] =
            [Flags::VLAN_STRIPPED, Flags::IP_CHECKSUM_GOOD, Flags::L4_CHECKSUM_GOOD]
                .map(|flag| flags.contains(flag).into());
        let ours = [
            entry.wqe_counter().into(),
            entry.byte_count().into(),
            entry.timestamp(),
            mark.wrapping_add(1).into(),
            vlan.into(),
            stripped,
            ip,
            transport,
        ];
        assert_eq!(ours, rest);
        assert!(
            (0..16).all(|asked| entry.is(asked) == (opcode == u64::from(asked) && format == 0))
        );
        assert_eq!(entry.syndrome(), matches!(opcode, 13 | 14).then_some(syndrome as u8));
    }
    let offsets =
        &recorded()["direct_verbs_structs_x86_64"]["mlx5_cqe (DPDK names)"]["byte_offsets"];
    assert!(offsets["rx_hash_res"] == Cqe::HASH && offsets["rx_hash_type"] == Cqe::HASH_TYPE);
}

#[test]
fn stamps_become_the_times_that_the_header_gives() {
    let mut random = Random(0);
    let cases: Vec<_> = (0..2000)
        .map(|_| {
            let (mask, cycles) = ((1 << 41) - 1, random.bits(41));
            let clock = ClockInfo {
                nanos: random.bits(61),
                cycles,
                fraction: random.bits(23),
                multiplier: random.bits(26) as u32,
                shift: 23,
                mask,
            };
            (clock, (cycles + random.bits(34)).wrapping_sub(1 << 33) & mask)
        })
        .collect();
    let question = |(ClockInfo { nanos, cycles, fraction, multiplier, shift, mask }, stamp): &(
        ClockInfo,
        u64,
    )| {
        format!("time {nanos} {cycles} {fraction} {multiplier} {shift} {mask} {stamp}")
    };
    let theirs = require!(ask("mlx5dv", "", &cases.iter().map(question).collect::<Vec<_>>()));
    assert!(cases.iter().map(|(clock, stamp)| clock.nanos_at(*stamp).to_string()).eq(theirs));
}

#[cfg(target_arch = "x86_64")]
#[test]
fn the_vector_kernels_give_the_bytes_of_the_scalar_ones() {
    use super::kernels::{Avx2, agrees_with_scalar, has_vectors};
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("movbe") {
        // SAFETY: the CPU has the features.
        assert_eq!((0..5000).find(|&seed| !unsafe { agrees_with_scalar::<Avx2>(seed, &[]) }), None);
        assert!(has_vectors());
    }
}

#[test]
fn fuzz_completions() {
    pollmode_fuzz::choices(1000, |input| {
        #[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
        let (seed, room) = (input.byte(), u16::from_le_bytes(input.array()));
        let entries: Vec<_> =
            std::iter::from_fn(|| (!input.is_empty()).then(|| Cqe(input.array()))).collect();
        let clock = ClockInfo {
            nanos: 1 << 60,
            cycles: 5,
            fraction: 7,
            multiplier: 1 << 25,
            shift: 23,
            mask: (1 << 41) - 1,
        };
        for entry in &entries {
            let RxMetadata { len, offset, flags, .. } =
                entry.describe(CqeFormat { headroom: 128, room, valid_flags: Flags::all() });
            assert!(
                len <= room && offset == 128 && !flags.intersects(Flags::CHAINED | Flags::OFFLOADS)
            );
            Syndromes::default().record(entry.syndrome().unwrap_or(0));
            clock.nanos_at(entry.timestamp());
        }
        #[cfg(target_arch = "x86_64")]
        if super::kernels::has_vectors() {
            // SAFETY: the CPU has the features.
            assert!(unsafe {
                super::kernels::agrees_with_scalar::<super::kernels::Avx2>(seed.into(), &entries)
            });
        }
    });
}

fn recorded() -> serde_json::Value {
    serde_json::from_str(include_str!("../../tests/devx-vectors.json")).unwrap()
}

#[test]
fn a_queue_pairs_memory_is_laid_out_as_dpdks() {
    let vectors = recorded()["vectors"].as_array().unwrap().clone();
    let with_memory: Vec<_> = vectors.iter().filter(|vector| vector["umem"].is_object()).collect();
    assert_eq!(with_memory.len(), 3);
    for vector in with_memory {
        let input = |key: &str| vector["inputs"][key].as_u64().unwrap() as usize;
        let rings = DevxRings {
            send_blocks: input("sq_wqebbs"),
            receives: input("rq_wqes"),
            receive_segments: (1 << input("log_rq_stride_bytes")) / 16,
        };
        let [_, record, size] = rings.layout();
        assert!(vector["umem"]["dbr_offset"] == record && vector["umem"]["umem_bytes"] == size);
    }
    assert_eq!(
        DevxRings { send_blocks: 0, receives: 1, receive_segments: 1 }.layout(),
        [16, 64, 128]
    );
}
