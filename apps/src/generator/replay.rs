//! The frames of a capture, as they go on a wire, and when each is due.

use std::time::Duration;

use pollmode::flow::Filter;
use pollmode::header::{Ethernet, Header, Layout, MacAddr, Vlan, protocol};
use pollmode::pace::Pacer;
use pollmode::{Burst, Caches, CutAt, Flags, Mbuf, Pool, RxQueue, Segmenter};

use super::capture_clock::CaptureClock;
use super::options::Options;
use super::source::Schedule;
use crate::traffic::{BURST, FCS};

/// A frame's timestamp, length and first bytes, which tell when a looped capture starts again.
type Fingerprint = (Duration, usize, [u8; 64]);

/// In one call.
const MOST_SKIPPED: usize = 1 << 17;

pub struct Replay {
    capture: RxQueue,
    filter: Option<Filter>,
    has_selected: bool,
    skipped: u64,
    /// How often the first frame has come.
    laps: u64,
    read: Burst,
    /// A packet that was captured before TSO or after GRO, and is being cut into frames.
    segmenting: Option<(Mbuf, Segmenter)>,
    /// The frame that is due next.
    next: Option<Mbuf>,
    mtu: usize,
    /// The destination and the source that replace the recorded ones.
    macs: [Option<MacAddr>; 2],
    keeps_timestamps: bool,
    /// The fixed rate, if any. Otherwise the recorded gaps are divided by `speed`.
    pub(super) schedule: Option<Schedule>,
    speed: f64,
    capture_clock: CaptureClock,
    repeats: bool,
    first: Option<Fingerprint>,
    start: u64,
    pub(super) due: u64,
}

impl Replay {
    pub fn new(options: &Options, capture: RxQueue, mtu: u16, start: u64) -> Self {
        Self {
            capture,
            filter: options.filter.clone(),
            has_selected: false,
            skipped: 0,
            laps: 0,
            read: Burst::new(BURST),
            segmenting: None,
            next: None,
            mtu: mtu.into(),
            macs: [options.flow.dst_mac, options.flow.src_mac],
            // An output capture gets the replay's times, unless its `keep_time` argument says otherwise.
            keeps_timestamps: options.tx.args().any(|(key, _)| key == "keep_time"),
            schedule: options
                .rate()
                .map(|rate| Schedule::new(rate, options.spacing, (0, 1), start)),
            speed: options.speed,
            capture_clock: CaptureClock::default(),
            repeats: options.repeats,
            first: None,
            start,
            due: start,
        }
    }

    /// Adds up to `most` frames that are due by `now`. Returns whether there may be more.
    pub(super) fn fill(
        &mut self,
        burst: &mut Burst,
        most: usize,
        now: u64,
        pool: &Pool,
        caches: &mut Caches,
    ) -> bool {
        burst.set_limit(most);
        while burst.room() > 0 {
            let Some(mut frame) = self.next.take().or_else(|| self.next_frame(now, pool, caches))
            else {
                if self.selects_nothing() {
                    log::warn!("the filter selects none of the capture's frames");
                    return false;
                }
                return self.segmenting.is_some()
                    || !self.read.is_empty()
                    || self.capture.has_backlog();
            };
            if self.due > now {
                self.next = Some(frame);
                break;
            }
            if let Some(schedule) = &mut self.schedule {
                self.due = schedule.advance(frame.len() + FCS);
            }
            if !self.keeps_timestamps {
                frame.remove_flags(Flags::TIME);
            }
            self.next = burst.push(frame).err();
        }
        true
    }

    fn next_frame(&mut self, now: u64, pool: &Pool, caches: &mut Caches) -> Option<Mbuf> {
        if self.segmenting.is_none() {
            let mut packet = self.next_selected(now, caches)?;
            for (offset, mac) in [0, size_of::<MacAddr>()].into_iter().zip(self.macs) {
                // The port refuses a frame that is too short for its addresses.
                let _ = mac.map(|mac| packet.write_at(offset, &mac.0));
            }
            let Some(segmenter) = self.segmenter_for(&packet) else { return Some(packet) };
            self.segmenting = Some((packet, segmenter));
        }
        let (whole, segmenter) = self.segmenting.as_mut()?;
        let mut piece = segmenter.next_piece(whole, caches.of(pool))?;
        whole.time().into_iter().for_each(|timestamp| piece.set_time(timestamp));
        if let Some((whole, _)) =
            self.segmenting.take_if(|(_, segmenter)| segmenter.remaining() == 0)
        {
            caches.free_one(whole);
        }
        Some(piece)
    }

    /// Reads on until the filter selects a frame, but not for so long that the run could not be ended. The frames
    /// that it skips still take their time.
    fn next_selected(&mut self, now: u64, caches: &mut Caches) -> Option<Mbuf> {
        for _ in 0..MOST_SKIPPED {
            if self.read.is_empty() {
                self.capture.receive(&mut self.read, caches);
            }
            let packet = self.read.pop_front()?;
            let is_timed = self.schedule.is_none();
            if let Some(timestamp) = packet.time().filter(|_| is_timed || !self.has_selected) {
                self.follow_timestamp(&packet, timestamp, now);
            }
            if self.filter.as_ref().is_none_or(|filter| filter.passes(&packet)) {
                self.has_selected = true;
                return Some(packet);
            }
            self.skipped += 1;
            caches.free_one(packet);
        }
        None
    }

    /// Whether it would loop for ever without a frame. A capture may repeat its first frame, so one lap is no proof.
    fn selects_nothing(&self) -> bool {
        !self.has_selected && self.laps > 2 && self.skipped > 8 * MOST_SKIPPED as u64
    }

    /// Only TCP is cut: nothing in a capture says where the datagrams of a merged UDP packet ended.
    fn segmenter_for(&self, packet: &Mbuf) -> Option<Segmenter> {
        let network = Layout::parse(packet.data())?.network?;
        let is_finished = network.has_length() && packet.len() <= network.offset + self.mtu;
        if is_finished || packet.flags().contains(Flags::TRUNCATED) {
            return None;
        }
        let cut = |size| {
            Segmenter::at(CutAt::Innermost(protocol::TCP), packet.data(), packet.len(), size)
        };
        let headers_len = cut(1)?.longest_piece() - 1;
        // Interfaces allow for one tag beyond their MTU.
        let longest = self.mtu + network.offset.min(Ethernet::LEN + Vlan::LEN);
        cut(longest.checked_sub(headers_len)?.try_into().ok()?)
    }

    /// Counts the laps and, without a fixed rate, works out when `packet` is due.
    fn follow_timestamp(&mut self, packet: &Mbuf, timestamp: Duration, now: u64) {
        if self.first.is_none() {
            // Start the clock at the first frame, which a pipe may deliver late.
            self.start = self.start.max(now);
        }
        let first = *self.first.get_or_insert_with(|| fingerprint(packet, timestamp));
        if self.repeats && timestamp == first.0 && fingerprint(packet, timestamp) == first {
            self.capture_clock.rewind();
            self.laps += 1;
        }
        if self.schedule.is_some() {
            return;
        }
        let elapsed = self.capture_clock.advance(timestamp);
        self.due = Pacer::constant(self.start, self.speed * 1e9)
            .due_after(elapsed.as_nanos().try_into().unwrap_or(u64::MAX));
    }
}

fn fingerprint(packet: &Mbuf, timestamp: Duration) -> Fingerprint {
    let start = std::array::from_fn(|at| packet.data().get(at).copied().unwrap_or(0));
    (timestamp, packet.len(), start)
}
