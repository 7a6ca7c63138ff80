//! What workers leave to the next ones: packets that waited for room, and the datagrams that they were following.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use pollmode_rss::Connections;

use crate::base::lock::lock;
use crate::port::queue::FileOutput;
use crate::{Mbuf, QueueId, Stream, WorkerConfig};

/// For each receive queue of a fan-out, its outer connections and its inner ones.
pub(crate) type KeptConnections = Arc<Mutex<HashMap<QueueId, [Option<Connections>; 2]>>>;

/// What one stream had yet to send. Dropping it counts the packets as stopped on that stream's output.
pub(crate) struct Unsent {
    stream: Stream,
    packets: Vec<Mbuf>,
    output: Arc<FileOutput>,
}

impl Unsent {
    pub(crate) fn new(stream: Stream, packets: Vec<Mbuf>, output: &Arc<FileOutput>) -> Self {
        Self { stream, packets, output: Arc::clone(output) }
    }

    /// How well `next` matches the old stream, if at all. The same two ports are best, then the same input, then
    /// the same output. Copies and what a match chose never follow their input alone, since they are not for the other outputs.
    fn match_score(&self, next: &Stream) -> Option<impl Ord + use<>> {
        let same_port = |one: Option<QueueId>, other: Option<QueueId>| {
            one.map(|queue| queue.port) == other.map(|queue| queue.port)
        };
        let (input, output) =
            (same_port(self.stream.rx, next.rx), same_port(self.stream.tx, next.tx));
        let follows_input = input
            && [&self.stream, next].iter().all(|stream| stream.leg.is_none_or(|leg| leg.takes_any));
        (follows_input || output).then_some((
            input && output,
            follows_input,
            next.leg.is_none_or(|leg| !leg.is_standby),
            self.stream.rx == next.rx,
            self.stream.tx == next.tx,
        ))
    }
}

impl Drop for Unsent {
    fn drop(&mut self) {
        self.output.count_orphans(self.packets.len());
    }
}

/// A runtime's [`Unsent`] packets.
#[derive(Clone, Default)]
pub(crate) struct UnsentPackets(Arc<Mutex<Vec<Unsent>>>);

impl UnsentPackets {
    pub(crate) fn add(&self, unsent: Vec<Unsent>) {
        lock(&self.0).extend(unsent.into_iter().filter(|unsent| !unsent.packets.is_empty()));
    }

    /// Finds a stream of `workers` for each, and returns its worker, its position and the packets.
    pub(crate) fn hand_out(&self, workers: &[WorkerConfig]) -> Vec<(usize, usize, Vec<Mbuf>)> {
        let place = |mut unsent: Unsent| {
            let streams = workers.iter().enumerate().flat_map(|(worker, config)| {
                config.streams.iter().enumerate().map(move |(nth, stream)| (worker, nth, stream))
            });
            let rated = streams.filter_map(|(worker, nth, stream)| {
                Some((unsent.match_score(stream)?, worker, nth))
            });
            let (_, worker, nth) = rated.max()?;
            Some((worker, nth, std::mem::take(&mut unsent.packets)))
        };
        lock(&self.0).drain(..).filter_map(place).collect()
    }

    /// Drops and counts them all.
    pub(crate) fn clear(&self) {
        lock(&self.0).clear();
    }
}
