//! Queues to which a peer's rings are attached, and from which they are detached, while a worker polls them.

use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};
use std::time::{Duration, Instant};

use pollmode_mbuf::sync::{Biased, Owner, TryLock};
use pollmode_rxq::Waker;

use super::{Alarm, Fault, Reader, Writer};
use crate::base::error::OrCannot;
use crate::driver::{Ledger, Queues, Receive, Transmit};
use crate::{Burst, Caches, DropReason, Result, Sleeper};

/// How long a peer that takes nothing keeps a worker from sleeping, and a port from stopping.
const STALL: Duration = Duration::from_millis(200);

/// The control thread's side of a device's queues.
pub(crate) struct PeerQueues<R, W> {
    rx_states: Vec<Arc<Biased<RxState<R>>>>,
    wakers: Vec<Arc<Waker>>,
    tx_states: Vec<Arc<Biased<TxState<W>>>>,
}

struct RxState<R> {
    rings: Vec<R>,
    current: usize,
    alarm: Alarm,
    /// The unread frames of detached rings. Only the poller may write the ledger.
    lost: usize,
}

struct TxState<W> {
    ring: Option<TxRing<W>>,
    alarm: Alarm,
    /// What the peer had yet to take, and since when.
    backlog: Option<(u16, Instant)>,
    /// The backlog of detached rings. Only the sender may write the ledger.
    left_in_ring: u64,
}

/// With fewer rings than queues, several queues share a ring under a lock.
enum TxRing<W> {
    Exclusive(W),
    Shared(Arc<TryLock<W>>),
}

impl<R: Reader, W: Writer> PeerQueues<R, W> {
    /// Makes the queues, with no rings attached.
    pub(crate) fn new(rx_queues: u16, tx_queues: u16) -> Result<(Self, Queues)> {
        let (mut peer_queues, mut queues) = (
            Self { rx_states: Vec::new(), wakers: Vec::new(), tx_states: Vec::new() },
            Queues::default(),
        );
        for _ in 0..rx_queues {
            let cell = Biased::new(RxState {
                rings: Vec::new(),
                current: 0,
                alarm: Alarm::default(),
                lost: 0,
            });
            let waker = Arc::new(Waker::new().or_cannot("make a receive queue")?);
            queues
                .rx
                .extend(cell.own().map(|rx| Box::new(Rx { rx, waker: Arc::clone(&waker) }) as _));
            peer_queues.rx_states.push(cell);
            peer_queues.wakers.push(waker);
        }
        for _ in 0..tx_queues {
            let cell = Biased::new(TxState {
                ring: None,
                alarm: Alarm::default(),
                backlog: None,
                left_in_ring: 0,
            });
            queues.tx.extend(cell.own().map(|tx| Box::new(Tx(tx)) as _));
            peer_queues.tx_states.push(cell);
        }
        Ok((peer_queues, queues))
    }

    pub(crate) fn attach(&self, (readers, writers): (Vec<R>, Vec<W>), alarm: &Alarm) {
        // Writers first: a frame may be waiting already, and its reply would find the link down.
        self.attach_writers(writers, alarm);
        self.attach_readers(readers, alarm);
    }

    /// Gives ring `i` to queue `i` modulo their number.
    fn attach_readers(&self, rings: Vec<R>, alarm: &Alarm) {
        self.with_rx_states(|rx_states| {
            rx_states.iter_mut().for_each(|rx| rx.alarm = alarm.clone());
            for (index, ring) in (0..rx_states.len()).cycle().zip(rings) {
                rx_states[index].rings.push(ring);
            }
        });
    }

    /// Gives queue `i` ring `i` modulo their number.
    fn attach_writers(&self, mut rings: Vec<W>, alarm: &Alarm) {
        rings.truncate(self.tx_states.len());
        let count = rings.len();
        self.with_tx_states(|tx_states| {
            for (index, ring) in rings.into_iter().enumerate() {
                if index + count >= tx_states.len() {
                    tx_states[index].ring = Some(TxRing::Exclusive(ring));
                    continue;
                }
                let ring = Arc::new(TryLock::new(ring));
                for tx in tx_states[index..].iter_mut().step_by(count) {
                    tx.ring = Some(TxRing::Shared(Arc::clone(&ring)));
                }
            }
            for tx in tx_states {
                (tx.alarm, tx.backlog) = (alarm.clone(), None);
            }
        });
    }

    /// Detaches the rings. If `is_final`, what waits in them is counted as lost.
    pub(crate) fn detach_readers(&self, is_final: bool) -> Vec<R> {
        self.with_rx_states(|rx_states| {
            let take = |rx: &mut RxState<R>| {
                rx.lost += if is_final { rx.abandon() } else { 0 };
                rx.current = 0;
                std::mem::take(&mut rx.rings)
            };
            rx_states.iter_mut().flat_map(|rx| take(rx)).collect()
        })
    }

    pub(crate) fn detach_writers(&self) -> Vec<W> {
        let rings: Vec<_> = self.with_tx_states(|tx_states| {
            tx_states.iter_mut().for_each(|tx| tx.stop_waiting());
            tx_states.iter_mut().filter_map(|tx| tx.ring.take()).collect()
        });
        let unshare = |ring| match ring {
            TxRing::Exclusive(ring) => Some(ring),
            TxRing::Shared(ring) => Arc::into_inner(ring).map(TryLock::into_inner),
        };
        rings.into_iter().filter_map(unshare).collect()
    }

    /// Counts the unread packets of rings that are detached already.
    pub(crate) fn count_lost(&self, packets: usize) {
        self.with_rx_states(|rx_states| {
            rx_states.iter_mut().take(1).for_each(|rx| rx.lost += packets);
        });
    }

    pub(crate) fn has_unread(&self) -> bool {
        self.with_rx_states(|rx_states| {
            rx_states.iter_mut().any(|rx| rx.trusted().any(R::has_unread))
        })
    }

    fn with_rx_states<T>(&self, visit: impl FnOnce(&mut [&mut RxState<R>]) -> T) -> T {
        let cells: Vec<_> = self.rx_states.iter().map(Arc::as_ref).collect();
        let result = Biased::visit_all(&cells, |mut rx_states| visit(&mut rx_states));
        self.wakers.iter().for_each(|waker| waker.wake());
        result
    }

    fn with_tx_states<T>(&self, visit: impl FnOnce(&mut [&mut TxState<W>]) -> T) -> T {
        let cells: Vec<_> = self.tx_states.iter().map(Arc::as_ref).collect();
        Biased::visit_all(&cells, |mut tx_states| visit(&mut tx_states))
    }
}

impl<R: Reader> RxState<R> {
    /// The rings, unless the peer is at fault: then their contents cannot be trusted, even for counting.
    fn trusted(&mut self) -> impl Iterator<Item = &mut R> {
        self.rings.iter_mut().filter(|_| self.alarm.fault().is_none())
    }

    fn abandon(&mut self) -> usize {
        self.trusted().map(R::abandon).sum()
    }

    #[inline(always)]
    fn receive(&mut self, burst: &mut Burst, caches: &mut Caches, ledger: &Ledger) {
        if self.lost > 0 {
            ledger.dropped(DropReason::Stopped, std::mem::take(&mut self.lost));
        }
        for _ in 0..self.rings.len() {
            if burst.room() == 0 || self.alarm.fault().is_some() {
                return;
            }
            self.current = if self.current + 1 < self.rings.len() { self.current + 1 } else { 0 };
            let before = burst.len();
            if let Err(fault) = self.rings[self.current].read(burst, caches, ledger) {
                self.alarm.raise(fault);
            }
            // The frames must have been copied before the alarm is looked at.
            fence(Ordering::Acquire);
            if self.alarm.fault().is_some() {
                return self.drop_if_zeroed(before, burst, caches, ledger);
            }
        }
    }

    /// Drops the frames from `first` on if the peer's memory was lost while they were copied.
    #[cold]
    fn drop_if_zeroed(
        &self,
        first: usize,
        burst: &mut Burst,
        caches: &mut Caches,
        ledger: &Ledger,
    ) {
        if self.alarm.fault() == Some(Alarm::MEMORY_LOST) {
            burst.filter_from(first, |packet| {
                ledger.dropped_packet(DropReason::Malformed, &packet);
                caches.free_one(packet);
                None
            });
        }
    }
}

struct Rx<R> {
    rx: Owner<RxState<R>>,
    waker: Arc<Waker>,
}

impl<R: Reader> Receive for Rx<R> {
    fn receive(&mut self, burst: &mut Burst, caches: &mut Caches, ledger: &Ledger) {
        self.rx.enter(|rx| rx.receive(burst, caches, ledger));
    }

    fn arm(&mut self, sleeper: &mut Sleeper) {
        self.waker.arm(sleeper);
        let armed = self.rx.enter(|rx| {
            if rx.lost > 0 {
                sleeper.stay_awake();
            } else if rx.alarm.fault().is_none() {
                rx.rings.iter_mut().for_each(|ring| ring.arm(sleeper));
            }
        });
        if armed.is_none() {
            sleeper.back_off();
        }
    }

    fn close(&mut self, ledger: &Ledger) {
        self.rx.enter(|rx| {
            ledger.dropped(DropReason::Stopped, std::mem::take(&mut rx.lost) + rx.abandon());
        });
    }
}

impl<W: Writer> TxState<W> {
    /// Runs `work` on the ring, unless there is none, or another queue keeps it for too long.
    #[inline(always)]
    fn with_ring<T>(&mut self, work: impl FnOnce(&mut W) -> Result<T, Fault>) -> Option<T> {
        /// A few microseconds, which is enough for another queue's burst unless its thread was preempted.
        const SPINS: usize = 1000;

        let mut current;
        let ring = match self.ring.as_mut().filter(|_| self.alarm.fault().is_none())? {
            TxRing::Exclusive(ring) => ring,
            TxRing::Shared(ring) => {
                current = (0..SPINS).find_map(|_| ring.try_take().or_else(pause))?;
                &mut *current
            }
        };
        work(ring).map_err(|fault| self.alarm.raise(fault)).ok()
    }

    fn reap(&mut self, caches: &mut Caches) -> bool {
        let Some(waiting) = self.with_ring(|ring| ring.reap(caches)) else { return false };
        self.backlog.take_if(|(before, _)| *before != waiting);
        waiting > 0
            && self.backlog.get_or_insert_with(|| (waiting, Instant::now())).1.elapsed() < STALL
    }

    /// Notes what the peer has not taken by now as left in the ring.
    fn stop_waiting(&mut self) {
        self.reap(&mut Caches::default());
        self.left_in_ring += self.backlog.take().map_or(0, |(waiting, _)| waiting.into());
    }

    fn record_left(&mut self, ledger: &Ledger) {
        if self.left_in_ring > 0 {
            ledger.left_in_ring().add(std::mem::take(&mut self.left_in_ring));
        }
    }
}

fn pause<T>() -> Option<T> {
    std::hint::spin_loop();
    None
}

struct Tx<W>(Owner<TxState<W>>);

impl<W: Writer> Transmit for Tx<W> {
    fn transmit(&mut self, burst: &mut Burst, caches: &mut Caches, ledger: &Ledger) {
        self.0.enter(|tx| {
            let offered = burst.len();
            tx.with_ring(|ring| ring.write(burst, caches, ledger));
            tx.backlog.take_if(|_| burst.len() < offered);
        });
    }

    fn reap(&mut self, caches: &mut Caches, ledger: &Ledger) -> bool {
        let reap = |tx: &mut TxState<W>| {
            tx.record_left(ledger);
            tx.reap(caches)
        };
        self.0.enter(reap).unwrap_or(true)
    }

    fn awaits_peer(&mut self) -> bool {
        self.0.enter(|tx| tx.backlog.is_some() || tx.left_in_ring > 0).unwrap_or(true)
    }

    fn close(&mut self, ledger: &Ledger) {
        self.0.enter(|tx| {
            tx.stop_waiting();
            tx.record_left(ledger);
        });
    }

    fn is_link_down(&mut self) -> bool {
        self.0.enter(|tx| tx.ring.is_none() || tx.alarm.fault().is_some()).unwrap_or(true)
    }
}
