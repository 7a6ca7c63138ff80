//! Copying frames that lie packed in memory into new buffers, a burst at a time.
#![expect(unsafe_code, reason = "fills buffers with vector moves, after one check for them all")]

use std::ptr;
use std::time::Duration;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::meta::{MAX_NANOS, Meta, State};
use super::{Burst, Cache, Flags, Tally, device};
use crate::memory::prefetch_once;
use crate::prefetch;

/// The most frames that are copied at a time.
const BATCH: usize = 32;
/// The usual group, doubled because each loop here follows only one pointer of a packet.
const GROUP: usize = 2 * super::burst::GROUP;
/// How many lines, lengths and times ahead of the copying to prefetch.
const AHEAD: usize = 128;

/// A cache line of a frame.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C, align(64))]
pub struct Line([u8; Self::LEN]);

impl Line {
    /// Its bytes.
    pub const LEN: usize = 64;
}

/// A receive time, as an mbuf stores it.
#[derive(Clone, Copy, Default)]
pub struct Timestamp(u64);

impl From<Duration> for Timestamp {
    fn from(time: Duration) -> Self {
        Self(time.as_nanos().min(MAX_NANOS.into()) as u64)
    }
}

impl From<Timestamp> for Duration {
    fn from(Timestamp(nanos): Timestamp) -> Self {
        Self::from_nanos(nanos)
    }
}

/// Frames in a row. Each begins a line, and the whole of its last line is copied.
#[derive(Clone, Copy)]
pub struct Frames<'a> {
    /// The length of each.
    pub lens: &'a [u16],
    /// The time of each.
    pub times: &'a [Timestamp],
    /// Their bytes, which more may follow.
    pub lines: &'a [Line],
    /// Whether there are too many to stay in the caches until they are copied again.
    pub outgrow_caches: bool,
}

/// How many frames, and how many of their lines.
pub type Copied = (usize, usize);

/// The copying loop, with the widest moves that this CPU has.
#[derive(Clone, Copy)]
pub struct Copier(unsafe fn(&Frames<'_>, &mut Cache, &mut Burst) -> Copied);

impl Default for Copier {
    fn default() -> Self {
        Self::all().next().expect("one needs nothing of the CPU")
    }
}

impl Copier {
    /// Those that this CPU can run, the fastest first.
    fn all() -> impl Iterator<Item = Self> {
        #[cfg(target_arch = "x86_64")]
        let vector = [
            // Intel's CPUs from before VBMI2 lower their clock for 512-bit moves.
            is_x86_feature_detected!("avx512vbmi2").then_some(Self(avx512)),
            is_x86_feature_detected!("avx2").then_some(Self(avx2)),
        ];
        #[cfg(not(target_arch = "x86_64"))]
        let vector: [Option<Self>; 0] = [];
        vector.into_iter().flatten().chain([Self(portable)])
    }

    /// Appends a batch of `frames` to `burst`, or those before one that is empty or whose lines do not fit a buffer.
    /// Does nothing unless the cache has a buffer for each.
    #[inline]
    pub fn copy(self, frames: &Frames<'_>, cache: &mut Cache, burst: &mut Burst) -> Copied {
        // SAFETY: `all` has checked that the CPU has its instructions.
        unsafe { self.0(frames, cache, burst) }
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512vbmi2")]
fn avx512(frames: &Frames<'_>, cache: &mut Cache, burst: &mut Burst) -> Copied {
    portable(frames, cache, burst)
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
fn avx2(frames: &Frames<'_>, cache: &mut Cache, burst: &mut Burst) -> Copied {
    portable(frames, cache, burst)
}

#[inline(always)]
fn portable(frames: &Frames<'_>, cache: &mut Cache, burst: &mut Burst) -> Copied {
    let room = (cache.data_room() / Line::LEN * Line::LEN) as u16;
    // An empty frame wraps. With a known count and no branch, this and the loops after it become vector code.
    if let Some(lens) = frames.lens.first_chunk::<BATCH>().filter(|_| burst.room() >= BATCH) {
        let last_byte = lens.iter().fold(0, |most, len| len.wrapping_sub(1).max(most));
        if usize::from(last_byte) < Line::LEN.min(room.into()) {
            // SAFETY: the burst has room, and each frame is one line, which a buffer has room for.
            return unsafe { copy_run::<true>(frames, BATCH, cache, burst) };
        } else if last_byte < room {
            // SAFETY: the burst has room, and each frame's lines fit a buffer.
            return unsafe { copy_run::<false>(frames, BATCH, cache, burst) };
        }
    }
    let lens = frames.lens.iter().take(burst.room().min(BATCH));
    match lens.take_while(|len| len.wrapping_sub(1) < room).count() {
        0 => (0, 0),
        // SAFETY: likewise.
        count => unsafe { copy_run::<false>(frames, count, cache, burst) },
    }
}

/// # Safety
/// `burst` has room for `count` frames, and the lines of each fit a buffer. With `ONE_LINE`, each has just one.
#[inline(always)]
unsafe fn copy_run<const ONE_LINE: bool>(
    frames: &Frames<'_>,
    count: usize,
    cache: &mut Cache,
    burst: &mut Burst,
) -> Copied {
    let lines_of = |len: u16| if ONE_LINE { 1 } else { u32::from(len).div_ceil(Line::LEN as u32) };
    let (lens, times) = (&frames.lens[..count], &frames.times[..count]);
    let lines = &frames.lines[..lens.iter().map(|&len| lines_of(len)).sum::<u32>() as usize];
    let outgrow_caches = frames.outgrow_caches;
    prefetch(lens.as_ptr().wrapping_add(AHEAD));
    (0..BATCH)
        .step_by(Line::LEN / size_of::<Timestamp>())
        .for_each(|nth| prefetch(times.as_ptr().wrapping_add(AHEAD + nth)));
    let (headroom, mut line) = (cache.headroom(), lines.as_ptr());
    // SAFETY: the free buffers are ours, and each becomes a packet. `at` is less than `count`. `lines` has the lines
    // of all the frames, and the caller vouches for the room.
    let is_copied = unsafe {
        device::exchange_runs(
            cache,
            burst,
            count,
            #[inline(always)]
            |fresh, out| {
                ptr::copy_nonoverlapping(fresh, out, count);
                #[expect(clippy::cast_ptr_alignment, reason = "a head begins a `Meta`")]
                let meta = |at| fresh.add(at).read().cast::<Meta>();
                let buffer = |at| (*meta(at)).buffer.as_ptr();
                in_groups(
                    count,
                    buffer,
                    #[inline(always)]
                    |at, buffer| {
                        let start = buffer.add(headroom.into()).cast::<[u8; Line::LEN]>();
                        for nth in 0..lines_of(*lens.get_unchecked(at)) as usize {
                            if outgrow_caches {
                                prefetch_once(line.wrapping_add(AHEAD));
                            } else {
                                prefetch(line.wrapping_add(AHEAD));
                            }
                            start.add(nth).write((*line).0);
                            line = line.add(1);
                        }
                    },
                );
                in_groups(
                    count,
                    meta,
                    #[inline(always)]
                    |at, meta| {
                        let mut state = State::new(headroom, *lens.get_unchecked(at));
                        state.flags = Flags::TIME;
                        ((*meta).state, (*meta).time_nanos) = (state, times.get_unchecked(at).0);
                    },
                );
                let bytes: u32 = lens.iter().map(|&len| u32::from(len)).sum();
                Tally { bytes: bytes as usize, flags: Flags::TIME }
            },
        )
    };
    if is_copied { (count, lines.len()) } else { (0, 0) }
}

/// Calls `store` with each index below `count` and what `load` gives for it, a group's loads before its stores.
#[inline(always)]
fn in_groups<T>(count: usize, load: impl Fn(usize) -> T, mut store: impl FnMut(usize, T)) {
    for first in (0..count / GROUP).map(|group| group * GROUP) {
        let loaded: [T; GROUP] = std::array::from_fn(|nth| load(first + nth));
        for (nth, value) in loaded.into_iter().enumerate() {
            store(first + nth, value);
        }
    }
    for at in count / GROUP * GROUP..count {
        store(at, load(at));
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use zerocopy::FromZeros;

    use super::*;
    use crate::{Caches, Hugepages, Pool, PoolConfig};

    proptest! {
        #[test]
        fn every_copier_takes_the_frames_that_fit_and_no_others(
            lens in prop_oneof![
                prop::collection::vec(1..=64_u16, 0..80),
                prop::collection::vec(prop_oneof![40 => 1..=256_u16, 1 => Just(0), 1 => 257..400_u16], 0..80),
            ],
            limit in 1..80_usize,
            headroom in 0..70_u16,
        ) {
            let mut config = PoolConfig::new(128);
            (config.headroom, config.buffer_size) = (headroom, headroom + 300);
            config.placement.hugepages = Hugepages::Never;
            let (pool, mut caches) = (Pool::new(config).unwrap(), Caches::default());
            let frame = |nth: usize| (0..lens[nth]).map(|at| (at as usize + 7 * nth) as u8).collect::<Vec<_>>();
            let time = |nth: usize| Duration::from_secs(nth as u64);
            let (mut lines, mut ends) = (Vec::new(), vec![0]);
            for nth in 0..lens.len() {
                for piece in frame(nth).chunks(Line::LEN) {
                    lines.push(Line::new_zeroed());
                    lines.last_mut().unwrap().0[..piece.len()].copy_from_slice(piece);
                }
                ends.push(lines.len());
            }
            let times: Vec<_> = (0..lens.len()).map(|nth| time(nth).into()).collect();
            let count = lens.iter().take(limit.min(BATCH)).take_while(|len| (1..=256).contains(*len)).count();

            for copier in Copier::all() {
                let (mut burst, frames) = (Burst::new(limit), Frames { lens: &lens, times: &times, lines: &lines, outgrow_caches: limit % 2 == 0 });
                prop_assert_eq!(copier.copy(&frames, caches.of(&pool), &mut burst), (count, ends[count]));
                prop_assert_eq!(burst.tally().bytes, lens[..count].iter().map(|&len| usize::from(len)).sum::<usize>());
                let got: Vec<_> = burst.iter().map(|packet| (packet.data().to_vec(), packet.time(), packet.flags())).collect();
                let expected: Vec<_> = (0..count).map(|nth| (frame(nth), Some(time(nth)), Flags::TIME)).collect();
                prop_assert_eq!(got, expected);
                // The next copier gets these buffers.
                burst.edit_headers(|frame| frame.fill(0));
                caches.free(&mut burst);
            }
        }
    }
}
