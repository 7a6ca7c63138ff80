//! One receive queue that feeds several streams.

use pollmode_rss::connection_hash;

use super::fwd_stream::FwdStream;
use super::shares::Shares;
use super::{Forward, StreamReport, Wait};
use crate::port::LiveStatus;
use crate::{Burst, Caches, Clock, Runtime, RxQueue, Sleeper, Spread};

pub(super) struct FanOut<F> {
    pub(super) rx: RxQueue,
    burst: Burst,
    spread: Spread,
    /// Copies need none.
    shares: Option<Shares>,
    /// The outputs' links. A file waits for its outputs, so its fan-out follows none.
    links: Vec<LiveStatus>,
    clock: Clock,
    pub(super) streams: Vec<FwdStream<F>>,
}

impl<F: Forward> FanOut<F> {
    pub(super) fn new(
        runtime: &Runtime,
        rx: RxQueue,
        streams: Vec<FwdStream<F>>,
        spread: Spread,
        made: &mut Vec<Shares>,
    ) -> Self {
        let (config, planned) = (runtime.plan().config(), streams.iter().map(FwdStream::planned));
        let shares = planned.clone().filter_map(|(stream, _)| stream.share);
        let shares = (spread != Spread::Copy).then(|| Shares::among(made, shares.collect()));
        let links = planned
            .filter(|&(_, wait)| wait != Wait::Forever)
            .map(|(stream, _)| runtime.ports()[stream.home_port()].live_status())
            .collect();
        let (burst, clock) = (Burst::for_receiving(config.burst), config.clock.clone());
        Self { rx, burst, spread, shares, links, clock, streams }
    }

    /// Moves one burst. Returns whether any packet moved.
    pub(super) fn poll(&mut self, caches: &mut Caches) -> bool {
        let has_received = !self.is_paused() && self.rx.receive(&mut self.burst, caches) > 0;
        if has_received {
            let mut now = None;
            let mut now = || *now.get_or_insert_with(|| self.clock.steady());
            if let Some(shares) = &mut self.shares {
                shares.follow(self.links.iter().map(|link| link.up_for(&mut now)));
            }
            self.distribute(caches);
        }
        self.streams
            .iter_mut()
            .fold(has_received, |moved, stream| stream.poll_share(caches) | moved)
    }

    fn is_paused(&self) -> bool {
        self.streams.iter().any(FwdStream::is_paused)
    }

    fn distribute(&mut self, caches: &mut Caches) {
        while let Some(mut packet) = self.burst.pop_front() {
            let index = if let Some(shares) = &self.shares {
                packet.gather_headers();
                shares.output(connection_hash(packet.data(), self.spread == Spread::InnerHash))
            } else {
                self.streams[1..].iter_mut().for_each(|stream| stream.accept_copy(&packet, caches));
                0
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
