//! Buffer split: delivering chosen parts of each frame, each in a buffer of its own.

use std::ops::Range;

use pollmode_mbuf::{Cache, DropReason, Flags, Mbuf};

/// Leaves of `packet` a segment for each of `parts`, which are in order. Its metadata still describes the whole frame.
pub(crate) fn split(
    packet: &mut Mbuf,
    parts: &[Range<usize>],
    cache: &mut Cache,
) -> Result<(), DropReason> {
    let (len, hash, verdicts) = (packet.len(), packet.hash(), packet.flags() & Flags::VERDICTS);
    let mut parts =
        parts.iter().map(|part| part.start..part.end.min(len)).filter(|part| !part.is_empty());
    let first = parts.next().ok_or(DropReason::Filtered)?;
    let mut tail: Option<Mbuf> = None;
    for part in parts {
        let segment = copy(packet, part, cache)?;
        match &mut tail {
            Some(tail) => tail.chain(segment).or(Err(DropReason::Oversize))?,
            None => tail = Some(segment),
        }
    }
    if first.start < packet.data().len() {
        packet.truncate(first.end);
        packet.advance(first.start).or(Err(DropReason::Malformed))?;
    } else {
        // The first buffer has the metadata, so the part moves to that.
        let moved = copy(packet, first, cache)?;
        packet.truncate(moved.len());
        let mut written = 0;
        for bytes in moved.segments() {
            packet.write_at(written, bytes).or(Err(DropReason::Malformed))?;
            written += bytes.len();
        }
    }
    tail.into_iter().try_for_each(|tail| packet.chain(tail)).or(Err(DropReason::Oversize))?;
    hash.into_iter().for_each(|hash| packet.set_hash(hash));
    packet.insert_flags(verdicts);
    Ok(())
}

fn copy(packet: &Mbuf, part: Range<usize>, cache: &mut Cache) -> Result<Mbuf, DropReason> {
    let (mut copy, mut start) =
        (cache.alloc_unzeroed(part.len()).ok_or(DropReason::NoBuffer)?, part.start);
    for bytes in copy.segments_mut() {
        packet.read_at(start, bytes).or(Err(DropReason::Malformed))?;
        start += bytes.len();
    }
    Ok(copy)
}
