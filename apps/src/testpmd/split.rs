//! From `--rxpkts` and `--mbuf-size` to the parts of each frame that a port delivers.

use std::ops::Range;

use pollmode::{Error, PoolConfig, Result};

/// DPDK has a pool for each segment, and discards a segment whose pool has buffers of size 0.
#[derive(Clone, Default)]
pub struct Split {
    pub lengths: Vec<usize>,
    /// The last stands for all further segments.
    pub buffer_sizes: Vec<usize>,
}

impl Split {
    /// The parts for a port on which the offload `is_on`. None stands for the whole frame.
    pub fn parts(&self, is_on: bool) -> Result<Vec<Range<usize>>> {
        let size_of = |nth: usize| self.buffer_sizes[nth.min(self.buffer_sizes.len() - 1)];
        let refuse = |cause: String, remedy| Err(Error::config(cause).with_remedy(remedy));
        if (0..self.lengths.len().max(1)).all(|nth| size_of(nth) == 0) {
            return refuse(
                "every segment would be discarded".into(),
                "give --mbuf-size a size that is not 0 for one",
            );
        } else if self.lengths.len() < 2 {
            return Ok(Vec::new());
        } else if !is_on {
            return refuse(
                "segments were given, and buffer split is off".into(),
                "turn on the receive offload `buffer_split`, which is bit 0x100000",
            );
        }
        let (mut parts, mut start) = (Vec::new(), 0);
        for (nth, &len) in self.lengths.iter().enumerate() {
            let room = size_of(nth).saturating_sub(PoolConfig::new(1).headroom.into());
            let is_kept = size_of(nth) > 0;
            if is_kept && room < len.max(1) {
                return refuse(
                    format!("segment {nth} has {len} bytes, and its buffers hold {room}"),
                    "raise its --mbuf-size",
                );
            }
            // A length of 0 is all that the buffer holds. What is beyond the last segment goes as that does.
            let end = match len {
                _ if nth + 1 == self.lengths.len() => usize::MAX,
                0 if is_kept => start + room,
                0 => break,
                len => start + len,
            };
            // The last segment ends where it was told to, and the rest follows in other buffers.
            let cut = if end == usize::MAX && len > 0 { start + len } else { end };
            parts.extend(
                [start..cut, cut..end].into_iter().filter(|part| is_kept && !part.is_empty()),
            );
            start = end;
        }
        if parts.is_empty() {
            return refuse(
                "every segment would be discarded".into(),
                "give a length to each that comes before one that is kept",
            );
        }
        Ok(parts)
    }
}
