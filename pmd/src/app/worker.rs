//! What a closure can do with packets.

use std::time::Duration;

use super::output::Output;
use crate::header::{Frame, MacAddr};
use crate::worker::{Books, Outputs};
use crate::{Burst, Cache, Caches, Clock, DropReason, Mbuf, PortId, Runtime, Stream};

/// The worker that runs a closure: its way to every port, its buffers, its counters and its clock.
///
/// Sending never waits or fails. Packets leave when the closure returns, and one that finds no room is counted
/// on its port. Those from a file or a ring wait for room, unless the port has taken nothing for a second.
///
/// ```
/// # let mut app = pollmode::App::new();
/// let mirror = app.port("net_null0")?;
/// app.stage(move |burst, worker| {
///     for mut packet in burst.drain() {
///         worker.send_copy(mirror, &packet);
///         match packet.parse() {
///             Ok(mut headers) => {
///                 headers.turn_around();
///                 worker.reply(packet);
///             }
///             Err(_) => worker.discard(packet, "malformed"),
///         }
///     }
/// });
/// # Ok::<(), pollmode::Error>(())
/// ```
pub struct Worker {
    pub(super) caches: Caches,
    /// By port.
    pub(super) outputs: Vec<Output>,
    pub(super) input: PortId,
    /// Whether what is sent now came from an input that can wait.
    pub(super) is_patient: bool,
    /// The packets that the current call has sent or discarded.
    pub(super) handled: usize,
    /// Those of them that it discarded.
    pub(super) discarded: usize,
    pub(super) books: Books,
    index: usize,
    clock: Clock,
    began: Duration,
}

impl Worker {
    pub(super) fn new(
        runtime: &Runtime,
        index: usize,
        began: Duration,
        streams: &[Stream],
        handles: &mut Outputs,
        is_ring: &[bool],
    ) -> Self {
        let clock = &runtime.plan().config().clock;
        let is_input =
            |port| streams.iter().any(|stream| stream.rx.is_some_and(|rx| rx.port == port));
        let output = |&stream: &Stream| {
            let tx = stream.tx?;
            let may_wait = !(is_ring[tx.port] && is_input(tx.port));
            Some(Output::new(
                &runtime.ports()[tx.port],
                stream,
                handles.take(tx),
                may_wait,
                clock.clone(),
            ))
        };
        Self {
            caches: runtime.caches(),
            outputs: streams.iter().filter_map(output).collect(),
            input: 0,
            is_patient: false,
            handled: 0,
            discarded: 0,
            books: Books::default(),
            index,
            clock: clock.clone(),
            began,
        }
    }

    /// Its number among the workers of its stage, from 0.
    pub fn index(&self) -> usize {
        self.index
    }

    /// The port that the burst came from. For a timer or a message, that of the last burst.
    #[inline]
    pub fn input(&self) -> PortId {
        self.input
    }

    /// The address that `port` had at the start.
    ///
    /// # Panics
    /// If there is no such port.
    #[inline]
    pub fn mac(&self, port: PortId) -> MacAddr {
        self.outputs[port].mac
    }

    /// The time since the app started, which never goes back. It takes some nanoseconds to read, so do that
    /// once for a burst.
    #[inline]
    pub fn now(&self) -> Duration {
        self.clock.steady().saturating_sub(self.began)
    }

    /// Sends `packet` on `port`. If there is no such port, it is discarded as `no_such_port`.
    #[inline]
    pub fn send(&mut self, port: PortId, packet: Mbuf) {
        let Some(output) = self.outputs.get_mut(port) else {
            return self.discard(packet, "no_such_port");
        };
        self.handled += 1;
        output.push(packet, self.is_patient, &mut self.caches);
    }

    /// Sends `packet` back on the [port that the burst came from](Self::input).
    #[inline]
    pub fn reply(&mut self, packet: Mbuf) {
        self.send(self.input, packet);
    }

    /// Sends a copy of `packet` on `port`. If the pool is empty, the port counts it as `no_buffer`.
    pub fn send_copy(&mut self, port: PortId, packet: &Mbuf) {
        if let Some(copy) = self.cache_of(port).and_then(|cache| cache.alloc_clone(packet)) {
            self.send(port, copy);
        } else if let Some(output) = self.outputs.get_mut(port) {
            self.handled += 1;
            output.forgo(packet, DropReason::NoBuffer);
        } else {
            self.write_off("no_such_port");
        }
    }

    /// Makes `frame`, and sends it on `port`. If it cannot be made, it is discarded as `no_buffer`.
    pub fn send_frame(&mut self, port: PortId, frame: &Frame<'_>) {
        match self.cache_of(port).map(|cache| cache.alloc_frame(frame)) {
            Some(Some(packet)) => self.send(port, packet),
            Some(None) => self.write_off("no_buffer"),
            None => self.write_off("no_such_port"),
        }
    }

    /// Frees `packet`, and counts it under `reason`, which `pollmode stats` and `/metrics` show.
    ///
    /// A packet that is merely dropped, or kept for later, is counted as consumed with no reason.
    #[inline]
    pub fn discard(&mut self, packet: Mbuf, reason: &'static str) {
        self.write_off(reason);
        self.caches.free_one(packet);
    }

    /// Keeps in `burst` the packets that `check` passes, and [discards](Self::discard) each of the others
    /// under the reason that it gives. It gets this worker too, to send or count with.
    #[inline]
    pub fn filter(
        &mut self,
        burst: &mut Burst,
        mut check: impl FnMut(&mut Mbuf, &mut Self) -> Result<(), &'static str>,
    ) {
        burst.filter_from(0, |mut packet| match check(&mut packet, self) {
            Ok(()) => Some(packet),
            Err(reason) => {
                self.discard(packet, reason);
                None
            }
        });
    }

    /// Adds to the counter `name`, which `pollmode stats` and `/metrics` show from then on.
    ///
    /// Names need no declaring. A worker keeps 64 of them, and 64 reasons; any more count as `other`.
    #[inline]
    pub fn count(&mut self, name: &'static str, amount: u64) {
        self.books.counters.add(name, amount);
    }

    /// The buffers to make packets from.
    #[inline]
    pub fn cache(&mut self) -> &mut Cache {
        self.caches.of(&self.outputs[self.input].pool)
    }

    fn cache_of(&mut self, port: PortId) -> Option<&mut Cache> {
        Some(self.caches.of(&self.outputs.get(port)?.pool))
    }

    #[inline]
    fn write_off(&mut self, reason: &'static str) {
        self.books.drops.add(reason, 1);
        self.handled += 1;
        self.discarded += 1;
    }
}

impl std::fmt::Debug for Worker {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Worker")
            .field("index", &self.index)
            .field("input", &self.input)
            .finish_non_exhaustive()
    }
}
