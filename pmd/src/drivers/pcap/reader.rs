//! A receive queue that streams a capture.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use pollmode_mbuf::device;
use rustix::event::{PollFd, PollFlags, poll};

use super::format::{Format, Packet, Unreadable};
use super::link_type::LinkType;
use super::progress::{EndReason, Progress};
use super::record::{RECORDS_PER_POLL, Record};
use super::source::Source;
use super::window::{self, Window};
use super::{ADD_ETHERNET, INFINITE_RX, LONGEST_PACKET, is_transient, other_formats};
use crate::base::error::OrCannot;
use crate::driver::{Args, Lease, Ledger, Receive};
use crate::header::{Header, MacAddr};
use crate::{Burst, Cache, Caches, DropReason, Error, Mbuf, Pool, Result, Sleeper};

/// A pcapng file may describe an Ethernet interface late. After this many packets of other links, the file is
/// refused.
const FOREIGN_PACKET_LIMIT: u64 = 100_000;

const BATCH: usize = 32;

#[derive(Clone, Copy)]
pub(super) struct Replay {
    pub(super) endless: bool,
    /// Give packets of other links an Ethernet header with this destination.
    pub(super) add_ethernet: Option<MacAddr>,
}

impl Replay {
    pub(super) fn new(args: &Args, mac: MacAddr) -> Self {
        let add_ethernet = args.is_on(&ADD_ETHERNET).then_some(mac);
        Self { endless: args.is_on(&INFINITE_RX), add_ethernet }
    }
}

/// What a pass over a capture meets.
pub(super) enum Item<'a> {
    Record(Record<'a>),
    /// So many packets of links that cannot be used.
    OtherLinks(usize),
}

pub(super) struct Reader {
    window: Window,
    format: Format,
    replay: Replay,
    progress: Arc<Progress>,
    /// The packet at the start of the window and its record's length, once it has been found.
    next: Option<(Packet, usize)>,
    /// The packets read in this pass over the file.
    packets: u64,
    /// Whether the pipe or the decompressor had nothing to give when it was last tried.
    is_starved: bool,
    has_usable_link: bool,
    has_usable_packet: bool,
    /// The link of the last packet that was skipped, and how many skipped packets are not yet in the ledger.
    skipped: (Option<LinkType>, usize),
}

impl Reader {
    /// Opens a capture and reads up to its first packet, so that the wrong file is refused at once.
    pub(super) fn open(path: &str, replay: Replay) -> Result<Self> {
        let window =
            Source::open(path).and_then(Window::new).or_cannot(format!("open `{path}`"))?;
        if replay.endless && window.is_pipe() {
            return Err(Error::config(format!("`{path}` cannot be read twice"))
                .with_remedy("save it to a file, to replay it again and again"));
        }
        let mut reader = Self::new(window, replay, Progress::new(path));
        reader.find_packet(u64::MAX);
        reader.progress.check().map(|()| reader)
    }

    /// Opens a capture only to [`scan`](Self::scan) it.
    pub(super) fn look_at(path: &str, replay: Replay) -> Option<Self> {
        let window = Source::open(path).and_then(Window::new).ok()?;
        Some(Self::new(window, replay, Progress::new(path)))
    }

    fn new(window: Window, replay: Replay, progress: Progress) -> Self {
        Self {
            window,
            format: Format::default(),
            replay,
            progress: Arc::new(progress),
            next: None,
            packets: 0,
            is_starved: false,
            has_usable_link: false,
            has_usable_packet: false,
            skipped: (None, 0),
        }
    }

    pub(super) fn progress(&self) -> &Arc<Progress> {
        &self.progress
    }

    /// Shows `visit` the whole capture, without moving this reader. Returns whether it would start again at its end,
    /// or `false` as soon as `visit` gives up or it proves longer than `limit` bytes.
    pub(super) fn scan(
        &self,
        limit: usize,
        mut visit: impl FnMut(&Item<'_>) -> Option<()>,
    ) -> bool {
        let (source, limit) = (self.window.source(), limit as u64);
        let source = source.second_reader().filter(|_| source.len() <= Some(limit));
        let Some(Ok(window)) = source.map(Window::new) else { return false };
        let replay = Replay { endless: false, ..self.replay };
        let mut pass = Self::new(window, replay, Progress::default());
        loop {
            pass.find_packet(limit);
            let skipped = std::mem::take(&mut pass.skipped.1);
            if skipped > 0 && visit(&Item::OtherLinks(skipped)).is_none() {
                return false;
            }
            match pass.with_next(|record| visit(&Item::Record(record))) {
                Some(Some(())) => pass.consume_next(),
                Some(None) => return false,
                None => break,
            }
        }
        let end_reason = pass.progress.end_reason.get();
        pass.has_usable_packet
            && matches!(end_reason, Some((EndReason::Complete | EndReason::CutOff, ..)))
    }

    /// Reads up to the next usable packet, if that begins within `limit` bytes. This waits for a decompressor.
    fn find_packet(&mut self, limit: u64) {
        while self.next.is_none()
            && self.window.position() <= limit
            && (self.step() || self.wait_for_decompressor())
        {}
    }

    /// Calls `then` with the packet that has been found, if any.
    #[inline]
    fn with_next<R>(&self, then: impl FnOnce(Record<'_>) -> R) -> Option<R> {
        let (Packet { bytes, missing, time, link }, _) = self.next.clone()?;
        let bytes = &self.window.bytes()[bytes];
        let destination = self.replay.add_ethernet.filter(|_| link != LinkType::Ethernet);
        let converted = destination.map(|destination| link.as_ethernet(bytes, destination));
        let (parts, drop_reason) = match &converted {
            _ if bytes.len() > LONGEST_PACKET => ([&[][..], bytes], Some(DropReason::Oversize)),
            None => ([&[][..], bytes], None),
            Some(None) => ([&[][..], bytes], Some(DropReason::Malformed)),
            Some(Some((header, payload))) => ([header.bytes(), payload], None),
        };
        Some(then(Record { parts, time, missing, drop_reason }))
    }

    #[inline]
    fn consume_next(&mut self) {
        if let Some((_, record_len)) = self.next.take() {
            self.window.consume(record_len);
            self.packets += 1;
        }
    }

    /// Returns `false` at once unless a file's decompressor is what the reader waits for.
    fn wait_for_decompressor(&self) -> bool {
        let descriptor = self.window.descriptor();
        let wait = || poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], None);
        self.is_starved && !self.window.is_pipe() && rustix::io::retry_on_intr(wait).is_ok()
    }

    /// Takes one step towards the next usable packet. Returns `false` if there is none to take now.
    #[inline]
    fn step(&mut self) -> bool {
        if self.progress.end_reason.get().is_some() {
            return false;
        }
        match self.format.next_record(self.window.bytes()) {
            Ok((len, Some(packet))) if self.can_use(packet.link) => {
                self.has_usable_packet = true;
                self.next = Some((packet, len));
                true
            }
            Ok((len, packet)) => self.skip(len, packet.map(|packet| packet.link)),
            Err(Unreadable::Incomplete(needed)) if needed <= window::MAX_SIZE => self.read_more(),
            // A pcapng block may hold anything, but no frame is this long.
            Err(Unreadable::Incomplete(needed)) if matches!(self.format, Format::PcapNg(_)) => {
                self.end(EndReason::BlockTooLong(needed))
            }
            Err(Unreadable::Incomplete(_) | Unreadable::Damaged) => self.end(EndReason::Damaged),
            Err(Unreadable::NotACapture) => self.end_as_no_capture(),
        }
    }

    #[inline]
    fn can_use(&self, link: LinkType) -> bool {
        link == LinkType::Ethernet || self.replay.add_ethernet.is_some() && link.is_convertible()
    }

    /// Steps over a record that has no packet, or one of a `foreign` link.
    fn skip(&mut self, len: usize, foreign: Option<LinkType>) -> bool {
        self.window.consume(len);
        self.has_usable_link |= self.format.newest_link().is_some_and(|link| self.can_use(link));
        if foreign.is_some() {
            self.packets += 1;
            self.skipped = (foreign, self.skipped.1 + 1);
        }
        let given_up =
            foreign.filter(|_| !self.has_usable_link && self.packets >= FOREIGN_PACKET_LIMIT);
        match self.format.only_link().filter(|&link| !self.can_use(link)).or(given_up) {
            Some(link) => self.end(EndReason::NotEthernet(link)),
            None => true,
        }
    }

    #[inline(never)]
    fn read_more(&mut self) -> bool {
        let result = self.window.extend();
        self.is_starved = result.as_ref().is_err_and(is_transient);
        self.progress.starved.store(self.is_starved && self.window.is_pipe(), Ordering::Relaxed);
        match result {
            Ok(true) => true,
            Ok(false) => self.reach_end(self.window.bytes().is_empty()),
            Err(_) if self.is_starved => false,
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => self.reach_end(false),
            Err(error) => self.end(EndReason::Unreadable(error)),
        }
    }

    fn reach_end(&mut self, is_whole: bool) -> bool {
        match (&self.format, self.skipped.0) {
            (Format::Undetected, _) => self.end_as_no_capture(),
            (Format::Pcap(file), _) if file.is_garbage(self.window.bytes()) => {
                self.end(EndReason::Damaged)
            }
            (_, Some(link)) if !self.has_usable_link => self.end(EndReason::NotEthernet(link)),
            _ if self.replay.endless && self.has_usable_packet => {
                (self.packets, self.has_usable_packet) = (0, false);
                self.format.rewind();
                self.window
                    .rewind()
                    .map_or_else(|error| self.end(EndReason::Unreadable(error)), |()| true)
            }
            _ => self.end(if is_whole { EndReason::Complete } else { EndReason::CutOff }),
        }
    }

    #[cold]
    fn end_as_no_capture(&mut self) -> bool {
        self.end(EndReason::NotACapture(other_formats::identify(self.window.bytes())))
    }

    #[cold]
    fn end(&mut self, end_reason: EndReason) -> bool {
        self.progress.end_reason.get_or_init(|| (end_reason, self.packets, self.window.position()));
        false
    }

    /// Takes the packets at the front that are whole Ethernet frames and fit one buffer, a batch at once.
    /// Returns whether the batch was full, so that there may be more.
    #[inline(always)]
    fn take_plain(&mut self, burst: &mut Burst, cache: &mut Cache) -> bool {
        let (mut frames, mut count, mut rest) = ([(&[][..], None); BATCH], 0, self.window.bytes());
        for frame in frames.iter_mut().take(burst.room()) {
            let Some((len, Packet { bytes, missing: 0, time, link: LinkType::Ethernet })) =
                self.format.peek(rest)
            else {
                break;
            };
            if bytes.is_empty() || bytes.len() > cache.data_room() {
                break;
            }
            (*frame, rest, count) = ((&rest[bytes], time), &rest[len..], count + 1);
        }
        let fill = |&(bytes, time): &(&[u8], Option<Duration>), packet: &mut Mbuf| {
            packet.data_mut().copy_from_slice(bytes);
            time.into_iter().for_each(|time| packet.set_time(time));
        };
        let frames = frames[..count].iter().map(|frame| (frame.0.len(), frame));
        let is_taken = count > 0 && device::fill_each(cache, burst, frames, fill);
        if is_taken {
            self.window.consume(self.window.bytes().len() - rest.len());
            (self.next, self.packets) = (None, self.packets + count as u64);
        }
        is_taken && count == BATCH
    }

    fn record_skipped(&mut self, ledger: &Ledger) {
        ledger.dropped(DropReason::OtherLinkType, std::mem::take(&mut self.skipped.1));
    }
}

pub(super) struct FileQueue {
    pub(super) reader: Lease<Reader>,
    pub(super) pool: Pool,
}

impl Receive for FileQueue {
    fn receive(&mut self, burst: &mut Burst, caches: &mut Caches, ledger: &Ledger) {
        let (reader, cache) = (&mut *self.reader, caches.of(&self.pool));
        if reader.next.is_some() {
            while reader.take_plain(burst, cache) && burst.room() > 0 {}
        }
        for _ in 0..RECORDS_PER_POLL {
            if reader.next.is_none() {
                if reader.step() {
                    continue;
                }
                break;
            }
            let deliver = |record: Record<'_>| {
                burst.room() > 0 && record.deliver(burst, cache, ledger, &reader.progress)
            };
            if reader.with_next(deliver) != Some(true) {
                break;
            }
            reader.consume_next();
        }
        reader.record_skipped(ledger);
    }

    fn arm(&mut self, sleeper: &mut Sleeper) {
        match (self.has_backlog(), self.reader.is_starved) {
            (false, _) => {}
            (true, true) => sleeper.watch(self.reader.window.descriptor()),
            (true, false) => sleeper.stay_awake(),
        }
    }

    fn is_patient(&self) -> bool {
        true
    }

    fn has_backlog(&self) -> bool {
        self.reader.progress.end_reason.get().is_none()
    }
}
