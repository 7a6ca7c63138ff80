//! A conversation with the PF. It lasts until the function is reset.

use std::time::{Duration, Instant};

use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, IntoBytes};

use super::admin_queue::{AdminQueue, Message};
use super::virtchnl::{Event, Features, Operation, Resources, Selection, VERSION};
use crate::drivers::common::card::{retry_for, vf};
use crate::{Error, Result};

/// How long the PF may take to answer, as in DPDK.
const PATIENCE: Duration = Duration::from_secs(2);

pub(super) struct Channel {
    queue: AdminQueue,
    pub(super) resources: Resources,
    /// The link's speed in Mbit/s while it is up, or 0 if that is unknown.
    link: Option<u32>,
    is_reset_announced: bool,
    /// The request that awaits an answer, and its time. No other is made meanwhile, so a dead PF is waited for only once.
    pending: Option<(Operation, Instant)>,
}

impl Channel {
    pub(super) fn new(queue: AdminQueue) -> Self {
        let resources = Resources::default();
        Self { queue, resources, link: None, is_reset_announced: false, pending: None }
    }

    /// Agrees on a version, and learns what the function has (`iavf_startup`).
    pub(super) fn greet(&mut self) -> Result<()> {
        let theirs: [U32; 2] = self.query(Operation::Version, VERSION.as_bytes())?;
        if theirs[0] != VERSION[0] || theirs[1] < VERSION[1] {
            let [major, minor] = theirs;
            return Err(Error::runtime(format!(
                "its physical function speaks virtchnl {major}.{minor}"
            ))
            .with_remedy("give that a driver for version 1.1"));
        }
        self.resources =
            self.query(Operation::GetResources, &Features::all().bits().to_le_bytes())?;
        Ok(())
    }

    /// Whether the function has been reset, or is about to be.
    pub(super) fn is_over(&mut self) -> bool {
        self.next_answer();
        self.is_reset_announced || !self.queue.is_intact()
    }

    /// See the field.
    pub(super) fn link(&mut self) -> Option<u32> {
        let is_over = self.is_over();
        self.link.filter(|_| !is_over)
    }

    /// Acts on events until an answer comes, or nothing more does.
    fn next_answer(&mut self) -> Option<Message> {
        // A PF that floods us must not keep the control thread.
        for _ in 0..64 {
            let message = self.queue.receive()?;
            if message.operation != Operation::Event as u32 {
                self.pending.take_if(|(pending, _)| *pending as u32 == message.operation);
                return Some(message);
            } else if let Ok((event, _)) = Event::read_from_prefix(&message.body) {
                self.note(event);
            }
        }
        None
    }

    fn note(&mut self, event: Event) {
        match event.kind.get() {
            Event::LINK => {
                let mut speed = event.speed.get();
                if !self.resources.has(Features::SPEED_IN_MBPS) {
                    speed = Event::SPEEDS.get(speed.trailing_zeros() as usize).map_or(0, |&it| it);
                }
                self.link = (event.is_link_up != 0).then_some(speed);
            }
            Event::RESET_IMPENDING | Event::PF_CLOSING => self.is_reset_announced = true,
            _ => {}
        }
    }

    fn send(&mut self, operation: Operation, body: &[u8]) -> bool {
        let is_sent = self.queue.send(operation as u32, body);
        self.pending = is_sent.then(|| (operation, Instant::now())).or(self.pending);
        is_sent
    }

    /// Has the PF reset the function, and returns whether it has (`iavf_request_reset`).
    pub(super) fn reset(&mut self) -> bool {
        if self.queue.is_intact() {
            self.send(Operation::Reset, &[]);
        }
        retry_for(PATIENCE, || (!self.queue.is_intact()).then_some(())).is_some()
    }

    /// Sends a request, and waits for the answer, which may be a refusal.
    pub(super) fn exchange(&mut self, operation: Operation, body: &[u8]) -> Result<Message> {
        let was_reset = || {
            Error::runtime("its physical function has reset it")
                .with_remedy("try again in a moment")
        };
        if self.is_over() {
            return Err(was_reset());
        } else if let Some((_, sent)) = self.pending {
            // A PF can lose a message. Its answer to any later one shows that it is there.
            if sent.elapsed() > PATIENCE {
                self.send(Operation::GetStats, Selection::new(self.resources.vsi, 0, 0).as_bytes());
            }
            return Err(vf::no_answer());
        } else if !self.send(operation, body) {
            return Err(vf::no_answer());
        }
        let outcome = retry_for(PATIENCE, || match self.next_answer() {
            Some(answer) if self.pending.is_none() => Some(Ok(answer)),
            _ => (self.is_reset_announced || !self.queue.is_intact()).then(|| Err(was_reset())),
        });
        outcome.unwrap_or_else(|| Err(vf::no_answer()))
    }

    /// Likewise, where a refusal is an error.
    pub(super) fn request(&mut self, operation: Operation, body: &[u8]) -> Result<Vec<u8>> {
        match self.exchange(operation, body)? {
            Message { status: 0, body, .. } => Ok(body),
            Message { status, .. } => Err(Error::runtime(format!(
                "its physical function refuses the request {operation:?}, with status {status}"
            ))
            .with_remedy("its host's `dmesg` says why")),
        }
    }

    /// Likewise, for an answer with content.
    pub(super) fn query<T: FromBytes>(&mut self, operation: Operation, body: &[u8]) -> Result<T> {
        let answer = self.request(operation, body)?;
        T::read_from_prefix(&answer).map(|(value, _)| value).map_err(|_| {
            Error::runtime(format!("its physical function's answer to {operation:?} is too short"))
                .with_remedy("see whether Linux's driver can start it, and look at `dmesg`")
        })
    }

    /// Enables or disables the queues that have a bit in `rx` or `tx`.
    pub(super) fn switch_queues(&mut self, operation: Operation, rx: u32, tx: u32) -> Result<()> {
        self.request(operation, Selection::new(self.resources.vsi, rx, tx).as_bytes()).map(drop)
    }

    /// Asks for so many pairs of queues. A PF that agrees resets the function, and one that cannot says how many it has
    /// (`i40e_vc_request_queues_msg`).
    pub(super) fn request_queues(&mut self, pairs: u16) {
        let offer = self.query::<U16>(Operation::RequestQueues, &pairs.to_le_bytes());
        if let Some(fewer) = offer.ok().filter(|&it| it > self.resources.pairs && it < pairs) {
            self.request_queues(fewer.get());
        }
    }
}
