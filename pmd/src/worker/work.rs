//! All that one worker serves: streams that have a receive queue to themselves, and fans.

use std::collections::{BTreeMap, HashMap};

use super::fan::Fan;
use super::lane::Lane;
use super::{Forward, StreamReport};
use crate::{Caches, QueueId, Result, Runtime, Sleeper, Stream, TxQueue};

/// The transmit handles that no stream has taken yet.
pub(super) struct Outputs(HashMap<QueueId, Vec<TxQueue>>);

impl Outputs {
    pub(super) fn take_all(runtime: &Runtime) -> Result<Self> {
        let take = |(tx, senders): (QueueId, _)| {
            Ok((tx, runtime.ports()[tx.port].tx_shares(tx.queue, senders)?))
        };
        crate::plan::senders(runtime.plan().streams())
            .into_iter()
            .map(take)
            .collect::<Result<_>>()
            .map(Self)
    }
}

pub(super) struct Work<F> {
    lanes: Vec<Lane<F>>,
    fans: Vec<Fan<F>>,
    /// The place in the plan of each of [`all_lanes`](Self::all_lanes).
    positions: Vec<usize>,
}

impl<F: Forward> Work<F> {
    pub(super) fn new(
        runtime: &Runtime,
        streams: &[Stream],
        outputs: &mut Outputs,
        forwarder: &mut impl FnMut(&Stream) -> F,
    ) -> Result<Self> {
        let input = |rx: QueueId| runtime.ports()[rx.port].rx_queue(rx.queue);
        let mut work = Self { lanes: Vec::new(), fans: Vec::new(), positions: Vec::new() };
        let mut shared = BTreeMap::new();
        for (position, stream) in streams.iter().enumerate() {
            let tx = stream.tx.and_then(|tx| outputs.0.get_mut(&tx)?.pop());
            if let Some((rx, spread)) = stream.rx.zip(stream.spread) {
                let (_, lanes) = shared.entry(rx).or_insert((spread, Vec::new()));
                lanes.push((position, Lane::new(runtime, *stream, None, tx, forwarder(stream))));
            } else {
                let rx = stream.rx.map(input).transpose()?;
                work.lanes.push(Lane::new(runtime, *stream, rx, tx, forwarder(stream)));
                work.positions.push(position);
            }
        }
        for (rx, (spread, lanes)) in shared {
            let (positions, lanes): (Vec<_>, _) = lanes.into_iter().unzip();
            work.fans.push(Fan::new(input(rx)?, lanes, spread, runtime.plan().config().burst));
            work.positions.extend(positions);
        }
        Ok(work)
    }

    /// Gives each a turn. Returns whether any packet moved.
    #[inline(always)]
    pub(super) fn go_round<const RECORD: bool>(&mut self, caches: &mut Caches) -> bool {
        let mut moved = false;
        for lane in &mut self.lanes {
            moved |= lane.take_turn::<RECORD>(caches);
        }
        if self.fans.is_empty() { moved } else { self.turn_fans(caches) | moved }
    }

    #[inline(never)]
    fn turn_fans(&mut self, caches: &mut Caches) -> bool {
        self.fans.iter_mut().fold(false, |moved, fan| fan.take_turn(caches) | moved)
    }

    pub(super) fn all_lanes(&mut self) -> impl Iterator<Item = &mut Lane<F>> {
        self.lanes.iter_mut().chain(self.fans.iter_mut().flat_map(|fan| &mut fan.lanes))
    }

    pub(super) fn arm(&mut self, sleeper: &mut Sleeper, caches: &mut Caches) {
        self.lanes.iter_mut().for_each(|lane| lane.arm(sleeper, caches));
        self.fans.iter_mut().for_each(|fan| fan.arm(sleeper, caches));
    }

    /// Swaps in each forwarder that is given for a position.
    pub(super) fn exchange(&mut self, forwarders: &mut [Option<F>]) {
        let Self { lanes, fans, positions } = self;
        let lanes = lanes.iter_mut().chain(fans.iter_mut().flat_map(|fan| &mut fan.lanes));
        for (lane, &position) in lanes.zip(&*positions) {
            forwarders[position]
                .iter_mut()
                .for_each(|other| std::mem::swap(&mut lane.forwarder, other));
        }
    }

    /// In the plan's order.
    pub(super) fn reports(&mut self, caches: &mut Caches) -> Vec<StreamReport> {
        let mut reports: Vec<_> = self.lanes.iter_mut().map(|lane| lane.report(caches)).collect();
        self.fans.iter_mut().for_each(|fan| reports.extend(fan.reports(caches)));
        let mut placed: Vec<_> = self.positions.iter().zip(reports).collect();
        placed.sort_by_key(|(position, _)| **position);
        placed.into_iter().map(|(_, report)| report).collect()
    }
}
