//! All that one worker serves: streams that have a receive queue to themselves, and fan-outs.

use std::any::Any;
use std::collections::BTreeMap;
use std::time::Duration;

use pollmode_mbuf::ring::Prefetch;

use super::fan_out::FanOut;
use super::fwd_stream::FwdStream;
use super::shares::Shares;
use super::{Backlog, Forward, LoopBody, Output, StreamReport, TxHandles, Unsent, Waits};
use crate::{Caches, Mbuf, QueueId, Result, Runtime, Sleeper, Stream};

/// With fewer streams, a round is so short that what a ring prefetches for its own next turn stays in the cache.
const MANY_STREAMS: usize = 32;

pub(super) struct Streams<F> {
    /// Those with a receive queue to themselves.
    direct: Vec<FwdStream<F>>,
    fan_outs: Vec<FanOut<F>>,
    /// The streams that have sent their first packets.
    primed: usize,
    caches: Caches,
}

impl<F: Forward> Streams<F> {
    pub(super) fn new(
        runtime: &Runtime,
        planned: &[Stream],
        waits: &Waits,
        outputs: &mut TxHandles,
        caches: Caches,
        shares: &mut Vec<Shares>,
        forwarder: &mut impl FnMut(&Stream) -> F,
    ) -> Result<Self> {
        let input = |rx: QueueId| runtime.ports()[rx.port].rx_queue(rx.queue);
        let (mut direct, mut shared) = (Vec::new(), BTreeMap::new());
        for (position, stream) in planned.iter().enumerate() {
            let wait = waits.of(stream);
            let output = stream.tx.map(|tx| outputs.take(tx)).map(|tx| match stream.leg {
                None => Output::only(runtime, tx, wait),
                Some(_) => Output::one_of_several(runtime, tx, wait, Backlog::new(1, 0)),
            });
            let make = |rx| {
                FwdStream::new(runtime, *stream, position, wait, rx, output, forwarder(stream))
            };
            if let Some((rx, leg)) = stream.rx.zip(stream.leg) {
                shared.entry(rx).or_insert((leg.fan_out, Vec::new())).1.push(make(None));
            } else {
                direct.push(make(stream.rx.map(input).transpose()?));
            }
        }
        let fan_out = |(rx, (index, streams)): (_, (usize, _))| {
            Ok(FanOut::new(
                runtime,
                input(rx)?,
                streams,
                &runtime.plan().config().fan_outs[index],
                shares,
            ))
        };
        let fan_outs = shared.into_iter().map(fan_out).collect::<Result<_>>()?;
        Ok(Self { direct, fan_outs, primed: 0, caches })
    }

    /// Has the stream at `position` send `packets` before it receives any.
    pub(super) fn inherit(&mut self, position: usize, packets: Vec<Mbuf>) {
        let stream = self.all_streams().0.find(|stream| stream.position == position);
        stream.expect("each position is that of a stream").inherit(packets);
    }

    /// Prefetches for the streams whose turns come `next`, so that their cache misses overlap the work before them.
    #[inline(never)]
    fn prefetch(next: &mut [FwdStream<F>]) {
        let steps = [Prefetch::Headers, Prefetch::Metadata, Prefetch::Slots];
        for (stream, step) in next.iter_mut().zip(steps) {
            stream.prefetch(step);
        }
    }

    #[inline(never)]
    fn poll_fan_outs(&mut self) -> bool {
        self.fan_outs
            .iter_mut()
            .fold(false, |moved, fan_out| fan_out.poll(&mut self.caches) | moved)
    }

    fn all_streams(&mut self) -> (impl Iterator<Item = &mut FwdStream<F>>, &mut Caches) {
        let in_fan_outs = self.fan_outs.iter_mut().flat_map(|fan_out| &mut fan_out.streams);
        (self.direct.iter_mut().chain(in_fan_outs), &mut self.caches)
    }
}

impl<F: Forward> LoopBody for Streams<F> {
    fn prime(&mut self) -> bool {
        let primed = self.primed;
        let (mut streams, caches) = self.all_streams();
        let has_more = streams.nth(primed).map(|stream| stream.prime(caches));
        drop(streams);
        self.primed += usize::from(has_more == Some(false));
        has_more.is_some()
    }

    #[inline(always)]
    fn poll_once<const RECORD: bool>(&mut self) -> bool {
        let mut moved = false;
        // A worker that is behind is so on most of its streams, and asking them all would slow one that is not.
        let is_behind =
            self.direct.len() >= MANY_STREAMS && self.direct[0].prefetch(Prefetch::Slots);
        let mut rest = &mut self.direct[..];
        while let Some(stream) = rest.split_off_first_mut() {
            if is_behind {
                std::hint::cold_path();
                Self::prefetch(rest);
            }
            moved |= stream.poll::<RECORD>(&mut self.caches);
        }
        if self.fan_outs.is_empty() { moved } else { self.poll_fan_outs() | moved }
    }

    fn arm(&mut self, sleeper: &mut Sleeper) -> Duration {
        self.direct.iter_mut().for_each(|stream| stream.arm(sleeper, &mut self.caches));
        self.fan_outs.iter_mut().for_each(|fan_out| fan_out.arm(sleeper, &mut self.caches));
        Duration::MAX
    }

    fn flush(&mut self) -> bool {
        let (streams, caches) = self.all_streams();
        streams.fold(false, |busy, stream| stream.flush(caches) | busy)
    }

    fn expect_successor(&mut self) {
        self.all_streams().0.for_each(FwdStream::expect_successor);
    }

    fn take_unsent(&mut self) -> Vec<Unsent> {
        self.all_streams().0.filter_map(FwdStream::take_unsent).collect()
    }

    fn stop(&mut self) {
        let (streams, caches) = self.all_streams();
        streams.for_each(|stream| stream.stop(caches));
    }

    fn finish(mut self) -> (Vec<StreamReport>, Box<dyn Any + Send>) {
        let mut reports = self.reports();
        let (shared, in_fan_outs): (Vec<_>, Vec<_>) =
            self.fan_outs.into_iter().map(|fan_out| (fan_out.rx, fan_out.streams)).unzip();
        let streams = self.direct.into_iter().chain(in_fan_outs.into_iter().flatten());
        let own: Vec<_> = streams.map(|stream| stream.finish(&mut reports)).collect();
        (reports, Box::new((own, shared)))
    }

    fn reports(&mut self) -> Vec<StreamReport> {
        let caches = &mut self.caches;
        let mut reports: BTreeMap<_, _> =
            self.direct.iter_mut().map(|stream| (stream.position, stream.report(caches))).collect();
        self.fan_outs.iter_mut().for_each(|fan_out| reports.extend(fan_out.reports(caches)));
        reports.into_values().collect()
    }

    /// Takes a `Vec<Option<F>>`, and swaps in each forwarder that is given for a position.
    fn exchange(&mut self, forwarders: &mut dyn Any) {
        let forwarders: &mut Vec<Option<F>> =
            forwarders.downcast_mut().expect("of the launched type");
        for stream in self.all_streams().0 {
            if let Some(other) = &mut forwarders[stream.position] {
                std::mem::swap(&mut stream.forwarder, other);
            }
        }
    }
}
