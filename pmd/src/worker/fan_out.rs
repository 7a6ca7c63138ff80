//! One receive queue that feeds several streams.

use pollmode_rss::share_of;

use super::fwd_stream::FwdStream;
use super::{Forward, StreamReport};
use crate::{Burst, Caches, RxQueue, Sleeper, Spread};

pub(super) struct FanOut<F> {
    pub(super) rx: RxQueue,
    burst: Burst,
    spread: Spread,
    pub(super) streams: Vec<FwdStream<F>>,
}

impl<F: Forward> FanOut<F> {
    pub(super) fn new(
        rx: RxQueue,
        streams: Vec<FwdStream<F>>,
        spread: Spread,
        burst: usize,
    ) -> Self {
        Self { rx, burst: Burst::for_receiving(burst), spread, streams }
    }

    /// Moves one burst. Returns whether any packet moved.
    pub(super) fn poll(&mut self, caches: &mut Caches) -> bool {
        let has_received = !self.is_paused() && self.rx.receive(&mut self.burst, caches) > 0;
        self.distribute(caches);
        self.streams
            .iter_mut()
            .fold(has_received, |moved, stream| stream.poll_share(caches) | moved)
    }

    fn is_paused(&self) -> bool {
        self.streams.iter().any(FwdStream::is_paused)
    }

    fn distribute(&mut self, caches: &mut Caches) {
        while let Some(mut packet) = self.burst.pop_front() {
            let index = match self.spread {
                Spread::Hash | Spread::InnerHash => {
                    packet.gather_headers();
                    share_of(packet.data(), self.streams.len(), self.spread == Spread::InnerHash)
                }
                Spread::Copy => {
                    self.streams[1..]
                        .iter_mut()
                        .for_each(|stream| stream.accept_copy(&packet, caches));
                    0
                }
            };
            self.streams[index].accept(packet);
        }
    }

    pub(super) fn arm(&mut self, sleeper: &mut Sleeper, caches: &mut Caches) {
        self.streams.iter_mut().for_each(|stream| stream.arm(sleeper, caches));
        if !self.is_paused() {
            self.rx.arm(sleeper);
        }
    }

    /// Each stream's position and report.
    pub(super) fn reports(&mut self, caches: &mut Caches) -> Vec<(usize, StreamReport)> {
        let has_input = self.rx.has_backlog();
        let streams = self.streams.iter_mut();
        streams
            .map(|each| (each.position, StreamReport { has_input, ..each.report(caches) }))
            .collect()
    }
}
