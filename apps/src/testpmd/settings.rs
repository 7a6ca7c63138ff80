//! How to forward: what the flags set, and what the prompt changes.

use std::collections::BTreeMap;

use pollmode::header::MacAddr;
use pollmode::{Config, Error, PortConfig, PortId, QueueId, Result, Retry, Stream, WorkerConfig};

use super::cli::{Lcore, Topology};
use super::split::Split;
use super::streams::{self, Route};
use crate::modes::{CsumSettings, FrameSettings, Mode, StreamSettings};

#[derive(Clone)]
#[expect(clippy::struct_excessive_bools, reason = "one for each switch")]
pub struct Settings {
    pub mode: Mode,
    pub retries: bool,
    pub retry: Retry,
    pub burst: usize,
    /// How many bursts of txonly frames each stream sends first.
    pub first_bursts: u32,
    pub frames: FrameSettings,
    pub topology: Topology,
    pub ports: Selection<PortId>,
    pub lcores: Selection<Lcore>,
    /// Every lcore that can forward.
    pub all_lcores: Vec<Lcore>,
    /// The settings that all ports share, and that one gets when it is attached.
    pub port: PortConfig,
    pub outputs: BTreeMap<PortId, Output>,
    /// What `csum` does on the transmit queues that differ from their port.
    pub queue_csums: BTreeMap<QueueId, CsumSettings>,
    pub split: Split,
    /// Whether ports split frames, unless they are told otherwise.
    pub splits: bool,
    pub record_cycles: bool,
    pub record_bursts: bool,
    pub numa: bool,
    pub no_pci: bool,
    /// The bytes of a packet that a buffer holds.
    pub data_room: usize,
}

/// A list, of which the first `count` are used for forwarding.
#[derive(Clone)]
pub struct Selection<T> {
    pub listed: Vec<T>,
    pub count: usize,
}

impl<T> Selection<T> {
    pub fn all(listed: Vec<T>) -> Self {
        Self { count: listed.len(), listed }
    }

    pub fn chosen(&self) -> &[T] {
        &self.listed[..self.count.min(self.listed.len())]
    }

    /// Lists `item`, which is used if all others are.
    pub fn add(&mut self, item: T) {
        self.count += usize::from(self.count == self.listed.len());
        self.listed.push(item);
    }

    pub fn remove(&mut self, item: &T)
    where
        T: PartialEq,
    {
        self.count -= usize::from(self.chosen().contains(item));
        self.listed.retain(|listed| listed != item);
    }
}

/// What modes do to the frames that one port sends.
#[derive(Clone, Copy, Default)]
pub struct Output {
    pub peer: Option<MacAddr>,
    pub vlan: Option<u16>,
    pub outer_vlan: Option<u16>,
    pub csum: CsumSettings,
}

impl Settings {
    pub fn output(&self, port: PortId) -> Output {
        self.outputs.get(&port).copied().unwrap_or_default()
    }

    pub fn csum(&self, queue: QueueId) -> CsumSettings {
        self.queue_csums.get(&queue).copied().unwrap_or(self.output(queue.port).csum)
    }

    /// Makes a change for `port` and each of its queues.
    pub fn change_csum(&mut self, port: PortId, change: impl Fn(&mut CsumSettings)) {
        let queues = self.queue_csums.iter_mut().filter(|(queue, _)| queue.port == port);
        queues
            .map(|(_, csum)| csum)
            .chain([&mut self.outputs.entry(port).or_default().csum])
            .for_each(change);
    }

    /// The destination of the frames that `port` addresses.
    pub fn peer(&self, port: PortId) -> MacAddr {
        self.output(port).peer.unwrap_or(StreamSettings::default_peer(port))
    }

    /// The lcores that forward, in the order of the workers, each with its streams.
    pub fn layout(&self) -> Vec<(&Lcore, Vec<Route>)> {
        let PortConfig { rx_queues, tx_queues, .. } = self.port;
        let routes =
            streams::routes(self.ports.chosen(), self.topology, self.mode, rx_queues, tx_queues);
        self.lcores
            .chosen()
            .iter()
            .zip(streams::share(&routes, self.lcores.chosen().len()))
            .collect()
    }

    pub fn routes(&self) -> Vec<Route> {
        self.layout().into_iter().flat_map(|(_, routes)| routes).collect()
    }

    /// Puts all but the ports into `config`.
    pub fn describe(&self, config: &mut Config) {
        let receives = self.mode != Mode::TxOnly && self.port.rx_queues > 0;
        let sends = (self.mode != Mode::RxOnly || self.first_bursts > 0) && self.port.tx_queues > 0;
        let worker = |(lcore, routes): (&Lcore, Vec<Route>)| {
            let stream = |route: &Route| {
                Stream::new(receives.then_some(route.rx), sends.then_some(route.tx))
            };
            let mut worker = WorkerConfig::new(routes.iter().map(stream));
            worker.cpus.clone_from(&lcore.cpus);
            worker
        };
        config.workers =
            self.layout().into_iter().filter(|_| receives || sends).map(worker).collect();
        config.memory.segments =
            self.frames.segments.iter().map(|len| len.div_ceil(self.data_room)).sum();
        (config.burst, config.retry) =
            (self.burst, if self.retries { self.retry } else { Retry::default() });
        (config.record_cycles, config.record_bursts) = (self.record_cycles, self.record_bursts);
    }

    /// Fails if the mode lacks something to start with.
    pub fn check(&self) -> Result<()> {
        let mode = self.mode;
        let (receives, sends) =
            (mode != Mode::TxOnly, mode != Mode::RxOnly || self.first_bursts > 0);
        for (flag, needed, queues) in
            [("--rxq", receives, self.port.rx_queues), ("--txq", sends, self.port.tx_queues)]
        {
            if needed && queues == 0 {
                return Err(Error::config(format!("{flag}=0 leaves {mode} with no queue"))
                    .with_remedy("ask for at least 1"));
            }
        }
        if self.ports.chosen().is_empty() {
            return Err(Error::config("no port forwards")
                .with_remedy("name some with `set portlist`, or attach one"));
        }
        self.check_frames()
    }

    pub fn check_frames(&self) -> Result<()> {
        let (len, data_room) = (self.frames.len(), self.data_room);
        let shortest = FrameSettings::HEADERS
            + if self.mode == Mode::FlowGen { FrameSettings::FCS } else { 0 };
        if !(shortest..=u16::MAX.into()).contains(&len) {
            let wrong = Error::config(format!("--txpkts makes a frame of {len} bytes"));
            return Err(wrong.with_remedy(format!("ask for {shortest} to {}", u16::MAX)));
        }
        // A frame that the ports were told to expect is chained as needed.
        let is_expected =
            self.port.mtu.is_some_and(|mtu| len <= usize::from(mtu) + usize::from(FRAMING));
        if let Some(len) = self.frames.segments.iter().find(|&&len| len > data_room && !is_expected)
        {
            let long = Error::config(format!(
                "--txpkts has a segment of {len} bytes, and a buffer holds {data_room}"
            ));
            return Err(
                long.with_remedy("raise --max-pkt-len or --mbuf-size, or list shorter segments")
            );
        }
        Ok(())
    }
}

/// An Ethernet header and an FCS: what `--max-pkt-len` counts and an MTU does not.
pub const FRAMING: u16 = 18;
