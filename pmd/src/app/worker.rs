//! What a closure can do with packets.

use std::sync::Arc;
use std::time::Duration;

use super::deadlock::WaitGraph;
use super::handoff::Handoff;
use super::order::{Anchor, Order};
use super::output::{Origin, StageOutput};
use crate::header::{FiveTuple, Frame, MacAddr, OuterHeaders, ParsedPacket};
use crate::port::{LiveStatus, MacAndMtu};
use crate::worker::{Allocations, AppCounters, TxHandles, Wait, Waits};
use crate::{
    Burst, Cache, Caches, Clock, MAX_BURST, Mbuf, Pool, PortId, Runtime, Stream, StreamReport,
};

/// The worker that runs a closure: its way to every port, its buffers, its counters and its clock.
///
/// Sending never waits or fails. Packets leave when the closure returns, in the order in which they came, whether
/// they were sent or left in the burst. A live packet that finds no room is counted on its port. One from a
/// file or a ring waits for room, and only that input pauses meanwhile.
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
    pub(super) outputs: Vec<StageOutput>,
    /// By port.
    pub(super) ports: Vec<Destination>,
    pub(super) input: PortId,
    /// Where the packets that are left in the burst go.
    pub(super) route: Option<PortId>,
    pub(super) origin: Origin,
    /// That of what a timer or a message sends. It may be a file's packet that the application had kept.
    pub(super) handler_origin: Origin,
    pub(super) order: Order,
    /// The received packet that the closure is at, if that is known.
    anchor: Anchor,
    /// The packets that the current call has sent or discarded.
    handled: usize,
    /// Those of them that it discarded.
    discarded: usize,
    /// Those that it could not make.
    unmade: usize,
    /// They are freed after the call, so that no packet which it makes has the address of one that it was given.
    pub(super) discards: Burst,
    allocations: Allocations,
    /// The packets that the application made, and those that ended in it.
    pub(super) balance: StreamReport,
    pub(super) counters: AppCounters,
    pub(super) handoff: Handoff,
    pub(super) is_handed: bool,
    /// Whether a file's packets wait for another worker, so that the files pause.
    holds_up_files: bool,
    graph: Arc<WaitGraph>,
    /// Of each port, as this round began. Packets need them, and here they take one load.
    links: Box<[MacAndMtu]>,
    link_changes: u64,
    clock: Clock,
    began: Duration,
}

pub(super) struct Destination {
    /// What the current call has sent to the port.
    pub(super) staged: Burst,
    pool: Pool,
    status: LiveStatus,
}

impl Worker {
    pub(super) fn new(
        runtime: &Runtime,
        handoff: Handoff,
        began: Duration,
        streams: &[Stream],
        handles: &mut TxHandles,
        (waits, graph): (&Waits, &Arc<WaitGraph>),
    ) -> Self {
        let wait = streams.iter().map(|stream| waits.of(stream)).find(|&wait| wait != Wait::Never);
        let output = |&stream: &Stream| {
            let tx = stream.tx?;
            let wait = wait.unwrap_or_default();
            Some(StageOutput::new(runtime, (stream, tx.port), handles.take(tx), wait, graph))
        };
        let destination = |port: &crate::Port| Destination {
            staged: Burst::new(MAX_BURST),
            pool: port.pool(),
            status: port.live_status(),
        };
        let kept = Origin { holder: Origin::kept(runtime.ports().len()), wait: Wait::Forever };
        Self {
            caches: runtime.caches(),
            outputs: streams.iter().filter_map(output).collect(),
            ports: runtime.ports().iter().map(destination).collect(),
            link_changes: LiveStatus::changes(),
            links: runtime.ports().iter().map(|port| port.live_status().mac_and_mtu()).collect(),
            input: 0,
            route: None,
            origin: Origin::LIVE,
            handler_origin: if wait == Some(Wait::Forever) { kept } else { Origin::LIVE },
            order: Order::new(),
            anchor: Anchor::Late,
            handled: 0,
            discarded: 0,
            unmade: 0,
            discards: Burst::new(MAX_BURST),
            allocations: Allocations::default(),
            balance: StreamReport::default(),
            counters: AppCounters::default(),
            handoff,
            is_handed: false,
            holds_up_files: false,
            graph: Arc::clone(graph),
            clock: runtime.plan().config().clock.clone(),
            began,
        }
    }

    /// Its number among the workers of its stage, from 0.
    #[inline]
    pub fn index(&self) -> usize {
        self.handoff.index
    }

    /// How many workers its stage has.
    #[inline]
    pub fn workers(&self) -> usize {
        self.handoff.workers()
    }

    /// Whether the burst was [handed](Self::hand_to) to it, as opposed to received.
    #[inline]
    pub fn is_handed(&self) -> bool {
        self.is_handed
    }

    /// The port that the burst came from. For a timer or a message, that of the last burst.
    #[inline]
    pub fn input(&self) -> PortId {
        self.input
    }

    /// The address of `port`. Like its MTU and its link, this follows a change within 50 ms.
    ///
    /// # Panics
    /// If there is no such port.
    #[inline]
    pub fn mac(&self, port: PortId) -> MacAddr {
        self.links[port].mac()
    }

    /// The MTU of `port`: the longest IP packet that it sends.
    ///
    /// # Panics
    /// If there is no such port.
    #[inline]
    pub fn mtu(&self, port: PortId) -> u16 {
        self.links[port].mtu()
    }

    /// Whether `port` is started, and its link is up.
    ///
    /// # Panics
    /// If there is no such port.
    #[inline]
    pub fn is_link_up(&self, port: PortId) -> bool {
        self.ports[port].status.is_up()
    }

    /// The [`index`](Self::index) of the worker to which the RSS of `port` gives the TCP or UDP packets of `flow`.
    ///
    /// There is none if the device spreads in a way of its own. Fragments, and packets that a flow rule steers, may go elsewhere.
    ///
    /// # Panics
    /// If there is no such port.
    pub fn worker_of(&mut self, port: PortId, flow: FiveTuple) -> Option<usize> {
        self.ports[port].status.queue_of(flow).map(usize::from)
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
        let Some(Destination { staged, .. }) = self.ports.get_mut(port) else {
            return self.discard(packet, "no_such_port");
        };
        self.handled += 1;
        if let Err(packet) = staged.push_unread(packet) {
            self.make_room_and_stage(port, packet);
        }
        if self.allocations.has_begun() && self.route == Some(port) {
            self.order.anchor(&self.ports[port].staged, self.anchor);
        }
    }

    /// Hands `packet` to the worker of this stage that has this [`index`](Self::index), which may be this one. Its closure
    /// gets it in a later burst, with the same [`input`](Self::input). One input's packets from one worker to another keep their order.
    ///
    /// A live packet is discarded as `worker_busy` while 1,024 are on their way there. A file's waits. If there is
    /// no such worker, it is discarded as `no_such_worker`. The counter `handed` has those that were passed on.
    #[inline]
    pub fn hand_to(&mut self, index: usize, packet: Mbuf) {
        if index >= self.workers() {
            return self.discard(packet, "no_such_worker");
        }
        self.handled += 1;
        let Origin { holder, wait } = self.current_origin();
        let is_of_file = wait == Wait::Forever && !self.graph.is_live_ring(holder);
        self.handoff.stage(index, packet, self.input, wait, is_of_file);
    }

    /// Sends `packet` back on the [port that the burst came from](Self::input).
    #[inline]
    pub fn reply(&mut self, packet: Mbuf) {
        self.send(self.input, packet);
    }

    /// Sends a copy of `packet` on `port`. If the pool is empty, the port counts it as `no_buffer`.
    pub fn send_copy(&mut self, port: PortId, packet: &Mbuf) {
        if let Some(copy) = self.cache_of(port).and_then(|cache| cache.alloc_clone(packet)) {
            let anchor = std::mem::replace(&mut self.anchor, Anchor::At(packet.address()));
            self.send(port, copy);
            self.anchor = anchor;
        } else if let Some(output) = self.outputs.get_mut(port) {
            (self.handled, self.unmade) = (self.handled + 1, self.unmade + 1);
            output.count_missing_copy(packet, self.origin);
        } else {
            self.count_unmade("no_such_port");
        }
    }

    /// A copy of `packet`, to change or to hand on. If the pool is empty there is none, which is counted as `no_buffer`.
    pub fn copy(&mut self, packet: &Mbuf) -> Option<Mbuf> {
        let copy = self.cache().alloc_clone(packet);
        if copy.is_none() {
            self.count_unmade("no_buffer");
        }
        copy
    }

    /// Makes `frame`, and sends it on `port`. If it cannot be made, it is discarded as `no_buffer`.
    pub fn send_frame(&mut self, port: PortId, frame: &Frame<'_>) {
        match self.cache_of(port).map(|cache| cache.alloc_frame(frame)) {
            Some(Some(packet)) => self.send(port, packet),
            Some(None) => self.count_unmade("no_buffer"),
            None => self.count_unmade("no_such_port"),
        }
    }

    /// Frees `packet`, and counts it under `reason`, which `pollmode stats` and `/metrics` show.
    ///
    /// A packet that is merely dropped, or kept for later, is counted as consumed with no reason. One that a
    /// worker's state still holds at the end is counted as `stopped`.
    #[inline]
    pub fn discard(&mut self, packet: Mbuf, reason: &'static str) {
        self.count_discard(reason);
        if let Err(packet) = self.discards.push(packet) {
            self.caches.free_one(packet);
        }
    }

    /// Keeps in `burst` the packets that `check` passes, and [discards](Self::discard) each of the others
    /// under the reason that it gives. It gets this worker too, to send or count with.
    #[inline]
    pub fn filter(
        &mut self,
        burst: &mut Burst,
        mut check: impl FnMut(&mut Mbuf, &mut Self) -> Result<(), &'static str>,
    ) {
        burst.filter_from(0, |mut packet| {
            self.anchor = Anchor::At(packet.address());
            match check(&mut packet, self) {
                Ok(()) => return Some(packet),
                Err(reason) => self.discard(packet, reason),
            }
            None
        });
        self.anchor = Anchor::Late;
    }

    /// [Pushes](OuterHeaders::push) `outer` onto each packet of `burst`, and discards those that cannot go into the tunnel.
    pub fn encapsulate(&mut self, burst: &mut Burst, outer: &OuterHeaders) {
        self.filter(burst, |packet, _| Ok(outer.push(packet)?));
    }

    /// [Parses](Burst::parse) `burst`, and sends each packet on the port that `choose` names, or
    /// [discards](Self::discard) it under the reason that it gives. It gets this worker too, to send or count with.
    ///
    /// Look the burst's keys up first, and find each packet's answer by its [position](ParsedPacket::position).
    ///
    /// ```
    /// # let mut app = pollmode::App::new();
    /// # let uplink = app.port("net_null0")?;
    /// let mut routes = pollmode::lookup::RouteTable::new()?;
    /// routes.insert("10.0.0.0/8".parse()?, uplink as u32)?;
    /// app.stage(move |burst, worker| {
    ///     let ports = routes.lookup(burst.parse().keys());
    ///     worker.dispatch(burst, |packet, _worker| Ok(ports[packet.position()].ok_or("no_route")? as usize));
    /// });
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[inline(always)]
    pub fn dispatch(
        &mut self,
        burst: &mut Burst,
        mut choose: impl FnMut(&mut ParsedPacket<'_>, &mut Self) -> Result<PortId, &'static str>,
    ) {
        for mut packet in burst.parse().drain() {
            match choose(&mut packet, self) {
                Ok(port) => self.send(port, packet.into_mbuf()),
                Err(reason) => self.discard(packet.into_mbuf(), reason),
            }
        }
    }

    /// Adds to the counter `name`, which `pollmode stats` and `/metrics` show from then on.
    ///
    /// Names need no declaring. A worker keeps 64 of them, and 64 reasons; any more count as `other`.
    #[inline]
    pub fn count(&mut self, name: &'static str, amount: u64) {
        self.counters.counts.add(name, amount);
    }

    /// The buffers to make packets from.
    #[inline]
    pub fn cache(&mut self) -> &mut Cache {
        self.allocations.begin();
        self.caches.of(&self.ports[self.input].pool)
    }

    fn cache_of(&mut self, port: PortId) -> Option<&mut Cache> {
        self.allocations.begin();
        Some(self.caches.of(&self.ports.get(port)?.pool))
    }

    fn count_unmade(&mut self, reason: &'static str) {
        self.count_discard(reason);
        self.unmade += 1;
    }

    #[inline]
    fn count_discard(&mut self, reason: &'static str) {
        self.counters.drops.add(reason, 1);
        self.handled += 1;
        self.discarded += 1;
    }

    #[cold]
    fn make_room_and_stage(&mut self, port: PortId, packet: Mbuf) {
        let (origin, staged) = (self.current_origin(), &mut self.ports[port].staged);
        if self.route == Some(port) {
            // Earlier packets may yet be left in the burst.
            self.order.sent.extend(staged.drain());
        } else {
            self.outputs[port].send(staged, origin, &mut self.caches);
        }
        let pushed = staged.push(packet);
        debug_assert!(pushed.is_ok(), "an output takes all");
    }

    /// A timer or a message that sends only what it has made sends live traffic, which must not hold up a
    /// file. Any other packet may be a file's.
    fn current_origin(&self) -> Origin {
        let is_handler = self.origin.holder == Origin::kept(self.ports.len());
        let made = || self.allocations.made() + self.unmade;
        if is_handler && made() >= self.handled - self.discarded {
            Origin::LIVE
        } else {
            self.origin
        }
    }

    /// Whether the current call has sent, discarded or made anything.
    #[inline]
    pub(super) fn has_acted(&self) -> bool {
        self.handled > 0 || self.allocations.has_begun()
    }

    /// Ends a call of a timer or for a message, if the next one's packets may have another origin.
    pub(super) fn end_handler(&mut self) {
        if self.handler_origin.wait != Wait::Never && self.has_acted() {
            self.end_call(0, None);
        }
    }

    /// Accounts for a call that was `given` so many packets, and sends what it staged. Those that it `left`
    /// in the burst are sent with them if they have the same port, and otherwise stay there.
    #[inline(never)]
    pub(super) fn end_call(&mut self, given: usize, left: Option<&mut Burst>) {
        let origin = self.current_origin();
        let made = self.allocations.end() + std::mem::take(&mut self.unmade);
        let (handled, discarded) =
            (std::mem::take(&mut self.handled), std::mem::take(&mut self.discarded));
        let passed_on = left.as_ref().map_or(0, |left| left.len()) + handled - discarded;
        self.balance.count_call(given, made, passed_on, discarded);

        let Self { caches, outputs, ports, order, .. } = self;
        if let Some((left, port)) = left.zip(self.route)
            && !ports[port].staged.is_empty()
            && !(left.is_empty() && order.sent.is_empty())
        {
            let staged = &mut ports[port].staged;
            for packet in order.merge(staged, left) {
                if staged.room() == 0 {
                    outputs[port].send(staged, origin, caches);
                }
                let pushed = staged.push(packet);
                debug_assert!(pushed.is_ok(), "an output takes all");
            }
        }
        order.forget_anchors();
        caches.free(&mut self.discards);
        for (output, Destination { staged, .. }) in outputs.iter_mut().zip(ports) {
            if !staged.is_empty() {
                output.send(staged, origin, caches);
            }
        }
        if self.handoff.has_unsent() {
            self.flush_handoff();
        }
    }

    #[inline(always)]
    pub(super) fn begin_round(&mut self) {
        if self.link_changes != LiveStatus::changes() {
            self.read_links();
        }
    }

    #[cold]
    fn read_links(&mut self) {
        self.link_changes = LiveStatus::changes();
        for (link, port) in self.links.iter_mut().zip(&self.ports) {
            *link = port.status.mac_and_mtu();
        }
    }

    /// Returns whether any packet went to another worker.
    #[inline(never)]
    pub(super) fn flush_handoff(&mut self) -> bool {
        let (before, Self { handoff, counters, balance, caches, .. }) =
            (self.handoff.given, &mut *self);
        let holds_up_files = handoff.flush(|packet, reason| {
            counters.drops.add(reason, 1);
            balance.consumed += 1;
            caches.free_one(packet);
        });
        counters.counts.add("handed", handoff.given - before);
        if std::mem::replace(&mut self.holds_up_files, holds_up_files) != holds_up_files {
            self.graph.set_overfull(holds_up_files);
        }
        self.handoff.given > before
    }
}

impl std::fmt::Debug for Worker {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Worker")
            .field("index", &self.index())
            .field("input", &self.input)
            .finish_non_exhaustive()
    }
}
