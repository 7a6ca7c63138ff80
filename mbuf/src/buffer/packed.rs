//! Copying frames that lie packed in memory into new buffers, a burst at a time.
#![expect(unsafe_code, reason = "fills buffers with vector moves, after one check for them all")]

use std::time::Duration;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::burst::GROUP;
use super::meta::{MAX_NANOS, Meta, State};
use super::{Burst, Cache, Flags, Tally, device};
use crate::prefetch;

/// How many lines ahead of the copying to prefetch.
const AHEAD: usize = 64;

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

    /// Appends the first of `frames` to `burst`, up to one that is empty or whose lines do not fit a buffer.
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

/// What some lengths add up to.
#[derive(Default)]
struct Totals {
    bytes: u32,
    lines: u32,
    /// The greatest length less one, which for an empty frame wraps.
    last_byte: u16,
}

impl Totals {
    /// Without a branch, the loop becomes vector code.
    #[inline(always)]
    fn of(lens: &[u16]) -> Self {
        let mut totals = Self::default();
        let mut add = |&len: &u16| {
            totals.bytes += u32::from(len);
            totals.lines += u32::from(len.wrapping_sub(1) / Line::LEN as u16 + 1);
            totals.last_byte = totals.last_byte.max(len.wrapping_sub(1));
        };
        let (runs, rest) = lens.as_chunks::<32>();
        for run in runs {
            run.iter().for_each(&mut add);
        }
        rest.iter().for_each(add);
        totals
    }
}

#[inline(always)]
fn portable(frames: &Frames<'_>, cache: &mut Cache, burst: &mut Burst) -> Copied {
    let room = (cache.data_room() / Line::LEN * Line::LEN) as u16;
    let fits = |len: &&u16| len.wrapping_sub(1) < room;
    let mut lens = &frames.lens[..frames.lens.len().min(burst.room())];
    if lens.first().is_none_or(|len| !fits(&len)) {
        return (0, 0);
    }
    let mut totals = Totals::of(lens);
    if totals.last_byte >= room {
        lens = &lens[..lens.iter().take_while(fits).count()];
        totals = Totals::of(lens);
    }
    let (count, headroom) = (lens.len(), cache.headroom());
    let (times, lines) = (&frames.times[..count], &frames.lines[..totals.lines as usize]);
    let mut run = Run { lens, times, line: lines.as_ptr(), headroom };
    // SAFETY: the burst has room for `count`, the free buffers are that many and ours, and each becomes a packet.
    // `lines` has the lines of all the frames, and each frame's fit a buffer after its headroom.
    let is_copied = unsafe {
        device::exchange_runs(
            cache,
            burst,
            count,
            #[inline(always)]
            |fresh, out| {
                if lines.len() == count {
                    run.fill::<true>(fresh.cast(), out.cast());
                } else {
                    run.fill::<false>(fresh.cast(), out.cast());
                }
                Tally { bytes: totals.bytes as usize, flags: Flags::TIME }
            },
        )
    };
    if is_copied { (count, lines.len()) } else { (0, 0) }
}

/// Frames that have been checked against the buffers, with a time for each.
struct Run<'a> {
    lens: &'a [u16],
    times: &'a [Timestamp],
    /// The first that has yet to be copied.
    line: *const Line,
    headroom: u16,
}

impl Run<'_> {
    /// # Safety
    /// `fresh` has a free buffer for each frame, and `out` a place. With `ONE_LINE`, no frame is longer.
    #[inline(always)]
    unsafe fn fill<const ONE_LINE: bool>(&mut self, fresh: *const *mut Meta, out: *mut *mut Meta) {
        let mut at = 0;
        while at + GROUP <= self.lens.len() {
            // SAFETY: the caller's promise, and the frames from `at` on are a group.
            unsafe { self.fill_group::<ONE_LINE, GROUP>(at, fresh, out) };
            at += GROUP;
        }
        for at in at..self.lens.len() {
            // SAFETY: likewise.
            unsafe { self.fill_group::<ONE_LINE, 1>(at, fresh, out) };
        }
    }

    /// # Safety
    /// As for `fill`, and the next `N` frames are those from `at` on.
    #[inline(always)]
    unsafe fn fill_group<const ONE_LINE: bool, const N: usize>(
        &mut self,
        at: usize,
        fresh: *const *mut Meta,
        out: *mut *mut Meta,
    ) {
        let mut state = State::new(self.headroom, 0);
        state.flags = Flags::TIME;
        // SAFETY: the caller's promise.
        unsafe {
            let metas = fresh.add(at).cast::<[*mut Meta; N]>().read();
            let buffers = metas.map(|meta| (*meta).buffer.as_ptr());
            out.add(at).cast::<[*mut Meta; N]>().write(metas);
            for (nth, (meta, buffer)) in metas.into_iter().zip(buffers).enumerate() {
                state.len = *self.lens.get_unchecked(at + nth);
                (*meta).state = state;
                (*meta).time_nanos = self.times.get_unchecked(at + nth).0;
                let start = buffer.add(self.headroom.into()).cast::<[u8; Line::LEN]>();
                let lines = if ONE_LINE { 1 } else { usize::from(state.len).div_ceil(Line::LEN) };
                for line in 0..lines {
                    prefetch(self.line.wrapping_add(line + AHEAD));
                    start.add(line).write((*self.line.add(line)).0);
                }
                self.line = self.line.add(lines);
            }
        }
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
            let count = lens.iter().take(limit).take_while(|len| (1..=256).contains(*len)).count();

            for copier in Copier::all() {
                let (mut burst, frames) = (Burst::new(limit), Frames { lens: &lens, times: &times, lines: &lines });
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
