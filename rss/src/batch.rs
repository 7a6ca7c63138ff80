//! Reading something from each packet of a batch.

use pollmode_mbuf::Mbuf;

/// Has `read` fill in a row for each of `packets`, until it refuses one. Returns whether it took them all.
#[inline(always)]
pub(crate) fn fill_from<T>(
    packets: &[Mbuf],
    rows: &mut [T],
    read: impl Fn(&Mbuf, &mut T) -> bool,
) -> bool {
    let read = |(packet, row)| read(packet, row);
    // Whole groups let the compiler unroll the loop.
    let ((groups, rest), (row_groups, last_rows)) =
        (packets.as_chunks::<4>(), rows[..packets.len()].as_chunks_mut::<4>());
    groups.iter().zip(row_groups).all(|(packets, rows)| packets.iter().zip(rows).all(read))
        && rest.iter().zip(last_rows).all(read)
}
