//! A transmit queue that writes a pcap file, with nanosecond stamps.
//!
//! Each burst is written at once, so the file is complete between any two bursts. A packet counts as
//! sent when its whole record has been written. After an error the unwritten packets stay with their sender,
//! and `direct.rs` heals the output or fails it.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use pollmode_mbuf::sync::{Biased, Owner};

use super::is_transient;
use super::record_format::{LONGEST_RECORD, RECORD_HEADER, RecordFormat, file_header};
use crate::base::output_file::{FileKind, OutputFile};
use crate::driver::{Handover, Ledger, Predecessor, Transmit};
use crate::{Burst, Caches, DropReason, Flags, Mbuf};

/// The most records that a pipe of 1 MiB holds. Only root can make a larger one.
const PIPE_RECORDS: usize = (1 << 20) / RECORD_HEADER;
/// How long to wait for a pipe's reader to come, or to take the end of a record.
pub(super) const READER_TIMEOUT: Duration = Duration::from_secs(3);

pub(super) enum State {
    /// The file still has its old contents, so packets wait in the buffer.
    NotBegun,
    Writing,
    /// The queue takes nothing until the control thread has mended this, or given up.
    Interrupted(io::Error),
    /// The queue drops all that it is sent.
    Failed,
}

pub(super) struct Writer {
    /// `None` while a pipe has no reader.
    pub(super) output: Option<OutputFile>,
    pub(super) state: State,
    /// Whether the state is `Interrupted` or `Failed`, for the control thread to see without a visit.
    is_down: Arc<AtomicBool>,
    record_format: RecordFormat,
    /// Records on their way out. It never grows, nor do the two lists of lengths.
    buffer: Vec<u8>,
    /// The length of each record that has yet to be counted, and that of its packet.
    uncounted: VecDeque<[u32; 2]>,
    /// The lengths of the records that went into a pipe last.
    piped: VecDeque<u32>,
    /// How much of the buffer has been written, and how much of that is whole records, now counted.
    written: usize,
    counted: usize,
    /// The length of the file's header and whole records; 0 until it has a header.
    whole_len: u64,
    /// The length of the records that last did not fit, for which there must be room before writing goes on.
    refused_len: usize,
    /// Packets that count as sent, but were still in the pipe when its reader left.
    pub(super) unread: u64,
}

impl Writer {
    pub(super) fn new(
        output: OutputFile,
        record_format: RecordFormat,
        is_down: Arc<AtomicBool>,
    ) -> Self {
        let is_pipe = matches!(output.kind(), FileKind::NamedPipe | FileKind::UnnamedPipe);
        Self {
            output: Some(output),
            state: State::NotBegun,
            is_down,
            record_format,
            buffer: Vec::with_capacity(LONGEST_RECORD),
            uncounted: VecDeque::with_capacity(LONGEST_RECORD / RECORD_HEADER),
            piped: VecDeque::with_capacity(if is_pipe { PIPE_RECORDS } else { 0 }),
            written: 0,
            counted: 0,
            whole_len: 0,
            refused_len: 0,
            unread: 0,
        }
    }

    pub(super) fn set_state(&mut self, state: State) {
        let is_down = matches!(state, State::Interrupted(_) | State::Failed);
        self.is_down.store(is_down, Ordering::Relaxed);
        self.state = state;
    }

    fn output(&mut self) -> io::Result<&mut OutputFile> {
        self.output.as_mut().ok_or_else(|| io::Error::from_raw_os_error(libc::EPIPE))
    }

    /// Empties the file, or sets it aside, and writes a header.
    pub(super) fn begin(&mut self) -> io::Result<()> {
        self.output()?.begin()?;
        self.write_header()
    }

    fn write_header(&mut self) -> io::Result<()> {
        let bytes = file_header(self.record_format.snaplen)?;
        self.whole_len = 0;
        self.output()?.file().write_all(&bytes).inspect_err(|_| self.truncate_partial_record())?;
        self.whole_len = bytes.len() as u64;
        Ok(())
    }

    /// Tries whether a regular file can be written again.
    pub(super) fn retry_file(&mut self) -> io::Result<()> {
        let whole_len = self.whole_len;
        if whole_len == 0 || !self.output()?.is_intact(whole_len) {
            // The quickest way to free a disk is to remove or empty the capture that filled it.
            self.output()?.begin_again()?;
            self.write_header()?;
        }
        let len = self.whole_len + (self.buffer.len() - self.written + self.refused_len) as u64;
        self.output()?.reserve(len)?;
        // The queue counts these records at its next turn.
        self.write_buffer().inspect_err(|_| self.truncate_partial_record())
    }

    /// Closes a pipe whose reader has left, so that the next reader does not get the rest of its bytes.
    pub(super) fn close_pipe(&mut self) {
        let Some(output) = self.output.take() else { return };
        let in_pipe = rustix::io::ioctl_fionread(output.file()).unwrap_or(0);
        let mut left = in_pipe.saturating_sub((self.written - self.counted) as u64);
        while let Some(len) = self.piped.pop_back().filter(|_| left > 0) {
            (left, self.unread) = (left.saturating_sub(len.into()), self.unread + 1);
        }
        self.piped.clear();
        self.written = self.counted;
        if !matches!(self.state, State::Failed) {
            self.set_state(State::Interrupted(io::Error::from_raw_os_error(libc::EPIPE)));
        }
    }

    /// Adds a record to the buffer, if there is room.
    fn append(&mut self, packet: &Mbuf, now: Duration) -> bool {
        let Some(len) = self.record_format.append(packet, now, &mut self.buffer) else {
            return false;
        };
        self.uncounted.push_back([len, packet.len()].map(|len| len as u32));
        true
    }

    fn write_buffer(&mut self) -> io::Result<()> {
        while self.written < self.buffer.len() {
            let mut file = self.output.as_ref().ok_or(io::ErrorKind::BrokenPipe)?.file();
            match file.write(&self.buffer[self.written..])? {
                0 => return Err(io::ErrorKind::WriteZero.into()),
                count => self.written += count,
            }
        }
        Ok(())
    }

    /// Writes what it can of the buffer. Returns whether that is empty now.
    fn flush(&mut self, ledger: &Ledger) -> bool {
        match self.state {
            State::Writing => {
                let outcome = self.write_buffer();
                self.count_written(ledger);
                match outcome {
                    Err(error) if !is_transient(&error) => self.interrupt(error),
                    _ => {}
                }
            }
            State::Failed => self.drop_records(0, DropReason::DeviceError, ledger),
            State::NotBegun | State::Interrupted(_) => {}
        }
        if self.uncounted.is_empty() {
            self.buffer.clear();
            (self.written, self.counted) = (0, 0);
        }
        self.uncounted.is_empty()
    }

    fn count_written(&mut self, ledger: &Ledger) {
        while let Some([record_len, packet_len]) =
            self.uncounted.pop_front_if(|[len, _]| self.counted + *len as usize <= self.written)
        {
            ledger.passed(1, packet_len as usize);
            self.counted += record_len as usize;
            self.whole_len += u64::from(record_len);
            if self.piped.capacity() > 0 {
                if self.piped.len() == self.piped.capacity() {
                    self.piped.pop_front();
                }
                self.piped.push_back(record_len);
            }
        }
    }

    #[cold]
    fn interrupt(&mut self, error: io::Error) {
        self.truncate_partial_record();
        self.set_state(State::Interrupted(error));
    }

    /// Only a regular file can be truncated.
    fn truncate_partial_record(&mut self) {
        if let Some(output) = self.output.as_mut().filter(|file| file.kind() == FileKind::Regular) {
            // If this fails, the file is no longer intact, and is not written again.
            let _ = output.cut_to(self.whole_len);
            self.written = self.counted;
        }
    }

    /// Drops all but the first `kept` of the records that have yet to be counted.
    fn drop_records(&mut self, kept: usize, reason: DropReason, ledger: &Ledger) {
        ledger.dropped(reason, self.uncounted.len() - kept);
        self.keep_records(kept);
    }

    /// Removes the records of which nothing has been written. Returns how many.
    #[cold]
    fn refuse_unwritten(&mut self) -> usize {
        let (records, len) = (self.uncounted.len(), self.buffer.len());
        self.keep_records(usize::from(self.written > self.counted));
        self.refused_len = len - self.buffer.len();
        records - self.uncounted.len()
    }

    fn keep_records(&mut self, kept: usize) {
        self.uncounted.truncate(kept);
        let kept_len: usize = self.uncounted.iter().map(|&[len, _]| len as usize).sum();
        self.buffer.truncate(self.counted + kept_len);
        self.written = self.written.min(self.buffer.len());
    }

    fn transmit(&mut self, burst: &mut Burst, caches: &mut Caches, ledger: &Ledger) {
        let now = self.record_format.clock.now();
        let mut is_empty = self.flush(ledger);
        while !burst.is_empty() {
            let mut taken = match self.state {
                State::Failed => {
                    ledger.dropped_packets(DropReason::DeviceError, burst);
                    return caches.free(burst);
                }
                State::Interrupted(_) => return,
                State::Writing if !is_empty => return,
                State::Writing | State::NotBegun => {
                    burst.iter().take_while(|packet| self.append(packet, now)).count()
                }
            };
            is_empty = self.flush(ledger);
            if matches!(self.state, State::Interrupted(_)) {
                taken -= self.refuse_unwritten();
            }
            if taken == 0 {
                return;
            }
            caches.free_front(burst, taken);
        }
    }

    /// Drops what waits, except the rest of a record that a pipe's reader has half of. Returns whether none is left.
    fn finish(&mut self, ledger: &Ledger) -> bool {
        self.flush(ledger);
        let (kept, reason) = match self.state {
            State::Writing => (usize::from(self.written > self.counted), DropReason::Stopped),
            State::NotBegun => (0, DropReason::Stopped),
            State::Interrupted(_) | State::Failed => (0, DropReason::DeviceError),
        };
        self.drop_records(kept, reason, ledger);
        self.uncounted.is_empty()
    }
}

/// The queue is full while the control thread visits the writer.
pub(super) struct WriteQueue {
    pub(super) writer: Owner<Writer>,
    pub(super) is_down: Arc<AtomicBool>,
    pub(super) unwritten: Unwritten,
    pub(super) handover: Handover,
}

/// A writer's records, which stay in it while its port restarts.
#[derive(Clone)]
pub(super) struct Unwritten(pub(super) Arc<Biased<Writer>>);

impl Predecessor for Unwritten {
    fn is_transmit(&self) -> bool {
        true
    }

    fn abandon(&mut self, ledger: &Ledger) {
        let deadline = Instant::now() + READER_TIMEOUT;
        while !self.0.visit(|writer| writer.finish(ledger)) {
            if Instant::now() > deadline {
                let cause = io::Error::other("its reader stopped in the middle of a packet");
                self.0.visit(|writer| writer.interrupt(cause));
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

impl Transmit for WriteQueue {
    fn transmit(&mut self, burst: &mut Burst, caches: &mut Caches, ledger: &Ledger) {
        self.writer.enter(|writer| writer.transmit(burst, caches, ledger));
    }

    fn reap(&mut self, _: &mut Caches, ledger: &Ledger) -> bool {
        self.writer.enter(|writer| writer.flush(ledger)) != Some(true)
    }

    fn is_link_down(&mut self) -> bool {
        self.is_down.load(Ordering::Relaxed)
    }

    fn offloads(&self) -> Flags {
        Flags::TRUNCATED
    }

    fn close(&mut self, ledger: &Ledger) {
        if self.handover.is_restarting() {
            self.handover.leave(self.unwritten.clone());
        } else {
            self.unwritten.abandon(ledger);
        }
    }
}
