//! The state machine of a port's connection to a peer. The control thread runs it, and it never waits for long.
//!
//! ```text
//! Down ─connect─► Handshake ─► Up ─disconnect, fault or stop─► Draining ─► Down
//! ```
//!
//! A handshake that fails is drained too, since the peer may already have our buffers.

use std::time::{Duration, Instant};

use super::{Disconnect, PeerQueues, Reader, Rings, Writer};
use crate::driver::{Device, DeviceCounters, Health, Queues, Setup, Status};
use crate::drivers::common::frame::Mtu;
use crate::drivers::common::rate_limited_log::RateLimitedLog;
use crate::{Pool, Result};

/// How long we have to read a peer's last frames, and the peer has to release our buffers.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a client waits to connect again after a refusal.
const RETRY_DELAY: Duration = Duration::from_secs(1);

/// What differs between memif and the two ends of vhost-user.
pub(crate) trait Transport: Send + Sized + 'static {
    type Reader: Reader;
    type Writer: Writer;
    /// One connection's socket and protocol state.
    type Connection: Send;

    /// Whether the port has a connection while it is stopped, too.
    const CONNECTS_WHILE_STOPPED: bool = false;
    /// Whether the port has the counter `unsealed_regions`.
    const MAPS_PEER_MEMORY: bool = true;

    /// Prepares for a start of the port, or refuses it.
    fn start(&mut self, setup: Setup<'_>) -> Result<()>;

    /// Serves a socket that other ports share. It is called in every state.
    fn poll_listener(&mut self) {}

    /// Accepts or makes a connection, if a peer is there.
    fn connect(&mut self, link: &mut Link<Self>) -> Option<Self::Connection>;

    /// Handles the peer's messages. It calls [`Link::set_up`] when the handshake is complete.
    fn poll(
        &mut self,
        connection: &mut Self::Connection,
        link: &mut Link<Self>,
    ) -> Result<(), Disconnect>;

    /// Begins to close a connection whose writers are detached. There is no `cause` if the port is stopping.
    /// Readers that this leaves attached are drained.
    fn disconnect(
        &mut self,
        connection: &mut Self::Connection,
        link: &mut Link<Self>,
        cause: Option<&Disconnect>,
    );

    /// Whether a peer that was disconnected may still use our buffers.
    fn holds_buffers(&self, _: &mut Self::Connection) -> bool {
        false
    }

    /// Counts what is left in `link.rings` after the drain.
    fn drained(_: &mut Link<Self>) {}

    /// `connection` is given only if its handshake is complete.
    fn status(&self, connection: Option<&Self::Connection>) -> Status;

    fn extra_counters(&self) -> Vec<(String, u64)> {
        Vec::new()
    }
}

/// What a started port's rings are made from.
pub(crate) struct PortParams {
    pub(crate) pool: Pool,
    pub(crate) mtu: Mtu,
    pub(crate) receives: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Down,
    Handshake,
    Up,
    Draining { deadline: Instant },
}

/// The state that every transport has.
pub(crate) struct Link<T: Transport> {
    /// This and `params` are there while the port is started.
    pub(crate) queues: Option<PeerQueues<T::Reader, T::Writer>>,
    pub(crate) params: Option<PortParams>,
    /// The connection's rings that are not attached. They keep the buffers that the peer may be using.
    pub(crate) rings: Rings<T::Reader, T::Writer>,
    pub(crate) log: RateLimitedLog,
    pub(crate) counts: Counts,
    state: State,
    is_server: bool,
    next_attempt: Instant,
}

#[derive(Default)]
pub(crate) struct Counts {
    connections: u64,
    peer_faults: u64,
    pub(crate) unsealed_regions: u64,
    pub(crate) left_in_rings: u64,
    /// Frames that came after the queues had closed. A full ring is the sender's to count.
    pub(crate) missed: u64,
}

impl<T: Transport> Link<T> {
    pub(crate) fn is_up(&self) -> bool {
        self.state == State::Up
    }

    pub(crate) fn set_up(&mut self) {
        self.counts.connections += u64::from(!self.is_up());
        self.state = State::Up;
    }

    /// Moves `rings` into the port's queues.
    pub(crate) fn attach(&mut self) {
        let Rings { readers, writers, alarm, .. } = &mut self.rings;
        if let Some(queues) = &self.queues {
            queues.attach((std::mem::take(readers), std::mem::take(writers)), alarm);
        }
    }

    /// Moves the readers back into `rings`. If `is_final`, their unread frames are counted as dropped.
    pub(crate) fn detach_readers(&mut self, is_final: bool) {
        self.rings.readers.extend(self.queues.iter().flat_map(|all| all.detach_readers(is_final)));
    }

    fn detach_writers(&mut self) {
        self.rings.writers.extend(self.queues.iter().flat_map(PeerQueues::detach_writers));
    }

    /// Detaches and drops the readers and writers. On return, no worker is in the peer's memory.
    pub(crate) fn drop_rings(&mut self) {
        self.detach_readers(false);
        self.detach_writers();
        (self.rings.readers, self.rings.writers) = Default::default();
    }

    /// Adds the frames that the peer has not taken from the detached writers to `tx_left_in_rings`.
    pub(crate) fn count_untaken(&mut self) {
        let untaken: usize = self.rings.writers.iter_mut().map(Writer::untaken).sum();
        self.counts.left_in_rings += untaken as u64;
    }

    /// Logs why the connection ends, and counts that if the peer is at fault.
    pub(crate) fn report(&mut self, cause: &Disconnect) {
        self.counts.peer_faults += u64::from(cause.is_refusal());
        match (self.is_up(), cause.is_refusal()) {
            (true, false) => self.log.info("the link is down", cause),
            (true, true) => self.log.warn("the link is down", cause),
            (false, _) => self.log.warn("no link", cause),
        }
    }

    /// Makes a client wait before it connects again.
    pub(crate) fn retry_later(&mut self) {
        if !self.is_server {
            self.next_attempt = Instant::now() + RETRY_DELAY;
        }
    }
}

pub(crate) struct PeerDevice<T: Transport> {
    /// It is dropped first, so that no queue is in the peer's memory when the peer sees the socket close.
    link: Link<T>,
    connection: Option<T::Connection>,
    transport: T,
}

impl<T: Transport> PeerDevice<T> {
    /// `name` begins each line of the log.
    pub(crate) fn new(transport: T, name: String, is_server: bool) -> Self {
        let link = Link {
            queues: None,
            params: None,
            rings: Rings::default(),
            log: RateLimitedLog::new(name),
            counts: Counts::default(),
            state: State::Down,
            is_server,
            next_attempt: Instant::now(),
        };
        Self { link, connection: None, transport }
    }

    /// Goes as far as it can without waiting for the peer.
    fn advance(&mut self) {
        self.transport.poll_listener();
        self.poll();
        if self.link.state == State::Down
            && (T::CONNECTS_WHILE_STOPPED || self.link.queues.is_some())
            && Instant::now() >= self.link.next_attempt
            && let Some(connection) = self.transport.connect(&mut self.link)
        {
            (self.connection, self.link.state) = (Some(connection), State::Handshake);
            self.poll();
        }
    }

    fn poll(&mut self) {
        if let (Some(connection), State::Handshake | State::Up) =
            (&mut self.connection, self.link.state)
            && let Err(cause) = (self.link.rings.check())
                .and_then(|()| self.transport.poll(connection, &mut self.link))
        {
            self.disconnect(Some(&cause));
        }
        self.drain();
    }

    fn disconnect(&mut self, cause: Option<&Disconnect>) {
        if let (Some(connection), State::Handshake | State::Up) =
            (&mut self.connection, self.link.state)
        {
            self.link.detach_writers();
            self.transport.disconnect(connection, &mut self.link, cause);
            self.link.state = State::Draining { deadline: Instant::now() + DRAIN_TIMEOUT };
        }
    }

    fn drain(&mut self) {
        let Self { link, connection: Some(connection), transport } = self else { return };
        let State::Draining { deadline } = link.state else { return };
        let is_busy = link.queues.as_ref().is_some_and(PeerQueues::has_unread)
            || transport.holds_buffers(connection);
        if !is_busy || Instant::now() >= deadline {
            link.detach_readers(true);
            T::drained(link);
            self.connection = None;
            (link.rings, link.state) = (Rings::default(), State::Down);
        }
    }
}

impl<T: Transport> Device for PeerDevice<T> {
    fn status(&mut self) -> Status {
        self.transport.status(self.connection.as_ref().filter(|_| self.link.is_up()))
    }

    fn start(&mut self, setup: Setup<'_>) -> Result<Queues> {
        let Setup { port, needs, pool, .. } = setup;
        self.transport.start(setup)?;
        let (peer_queues, queues) = PeerQueues::new(needs.rx_queues, needs.tx_queues)?;
        let (pool, mtu, receives) = (pool.clone(), Mtu(port.mtu), needs.rx_queues > 0);
        self.link.queues = Some(peer_queues);
        self.link.params = Some(PortParams { pool, mtu, receives });
        self.advance();
        Ok(queues)
    }

    fn stop(&mut self) {
        // Closing the queues has counted what was unread.
        if T::CONNECTS_WHILE_STOPPED {
            self.link.drop_rings();
        } else {
            self.link.detach_readers(false);
            self.disconnect(None);
        }
        (self.link.queues, self.link.params) = (None, None);
        self.drain();
    }

    fn is_disconnecting(&self) -> bool {
        matches!(self.link.state, State::Draining { .. })
    }

    fn counters(&mut self) -> DeviceCounters {
        let counts = &self.link.counts;
        let common = [
            ("connections", Some(counts.connections)),
            ("peer_faults", Some(counts.peer_faults)),
            ("unsealed_regions", T::MAPS_PEER_MEMORY.then_some(counts.unsealed_regions)),
            ("tx_left_in_rings", Some(counts.left_in_rings)),
        ];
        let common = common.into_iter().filter_map(|(name, count)| Some((name.to_owned(), count?)));
        let extra = common.chain(self.transport.extra_counters()).collect();
        DeviceCounters { missed: Some(counts.missed), extra }
    }

    fn service(&mut self) -> Result<Health> {
        self.advance();
        Ok(Health::Good)
    }
}
