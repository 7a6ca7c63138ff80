//! Turning an app into a plan: which worker has which queue.

use std::collections::HashSet;
use std::path::PathBuf;

use super::program::Programs;
use super::stage::StagePlacement;
use super::{App, handoff};
use crate::base::error::refuse;
use crate::limits::{MAX_MESSAGES, MAX_QUEUES};
use crate::service::{ForwardEntry, Outline};
use crate::{Error, Plan, PortId, QueueId, Result, Stream, WorkerConfig};

/// The queues that a ring's device has.
const RING_QUEUES: u16 = 16;

impl App {
    /// Checks the app. The CPUs that its stages name count only with `pins_cpus`.
    pub(crate) fn lay_out(mut self, pins_cpus: bool) -> Result<(Outline, Programs)> {
        self.check()?;
        self.check_routes()?;
        let pollers = self.pollers()?;
        self.count_queues(&pollers);

        let (mut programs, mut owners) = (Vec::new(), Vec::new());
        for (owner, stage) in self.stages.iter_mut().enumerate() {
            for index in 0..stage.placement().workers {
                let inputs = (0..pollers.len()).filter(|&port| pollers[port] == Some(owner));
                let inputs = inputs.map(|port| Stream::new(QueueId::new(port, index as u16), None));
                let outputs = self.config.ports.iter().enumerate().map(|(port, (_, settings))| {
                    let queue = programs.len() as u16 % settings.tx_queues;
                    Stream::new(None, QueueId::new(port, queue))
                });
                let mut worker = WorkerConfig::new(inputs.chain(outputs));
                worker.cpus.extend(stage.placement().cpus.get(index).filter(|_| pins_cpus));
                owners.push(vec![owner; worker.streams.len()]);
                self.config.workers.push(worker);
                let program =
                    stage.program(index).map_err(|error| error.about(&stage.placement().name))?;
                programs.push((index, program));
            }
        }
        let workers = programs.len() as u32;
        self.reserve(self.reserved_per_worker.saturating_mul(workers));
        self.config.memory.spare_buffers = handoff::DEPTHS.iter().sum::<usize>() as u32 * workers;
        let stage = |name: &String| ForwardEntry {
            name: name.clone(),
            mode: "app".to_owned(),
            ..ForwardEntry::default()
        };
        let forwards = self.placements().map(|placement| stage(&placement.name)).collect();
        let outline = Outline {
            plan: Plan::new(self.config)?,
            ports: self.ports,
            forwards,
            owners,
            channels: self.channels,
            exits_on_eof: self.exits_on_eof,
            eof_linger: self.eof_linger,
            metrics: self.metrics,
            path: PathBuf::new(),
        };
        Ok((outline, programs))
    }

    fn placements(&self) -> impl Iterator<Item = &StagePlacement> {
        self.stages.iter().map(|stage| stage.placement())
    }

    fn check(&self) -> Result<()> {
        if self.ports.is_empty() || self.stages.is_empty() {
            let missing = if self.ports.is_empty() { "port" } else { "stage" };
            let remedy = format!("add one with `App::{missing}`");
            return refuse(format!("the app has no {missing}"), remedy);
        }
        if let Some(placement) = self.placements().find(|placement| placement.workers == 0) {
            return refuse(format!("`{}` has no worker", placement.name), "give it at least one");
        }
        let workers = self.placements().map(|each| each.workers).fold(0, usize::saturating_add);
        if workers > MAX_QUEUES.into() {
            let remedy = format!("use at most {MAX_QUEUES}");
            return refuse(format!("there are {workers} workers"), remedy);
        }
        if let Some(channel) =
            self.channels.iter().find(|each| !(1..=MAX_MESSAGES).contains(&each.capacity))
        {
            let cause =
                format!("channel `{}` cannot hold {} messages", channel.name, channel.capacity);
            return refuse(cause, format!("ask for 1 to {MAX_MESSAGES}"));
        }
        let names = (self.ports.iter().map(|port| ("ports", &port.name)))
            .chain(self.placements().map(|placement| ("stages", &placement.name)))
            .chain(self.channels.iter().map(|channel| ("channels", &channel.name)));
        let mut seen = HashSet::new();
        match { names }.find(|&name| !seen.insert(name)) {
            Some((kind, name)) => {
                refuse(format!("two {kind} are named `{name}`"), "give each a name of its own")
            }
            None => Ok(()),
        }
    }

    fn name_of(&self, port: PortId) -> Result<&str> {
        self.ports.get(port).map(|port| port.name.as_str()).ok_or_else(|| {
            Error::config(format!("there is no port {port}"))
                .with_remedy("use the ids that `App::port` and `App::ring` return")
        })
    }

    fn check_routes(&self) -> Result<()> {
        let mut routes = vec![None; self.ports.len()];
        for &(input, output) in &self.config.routes {
            let (name, _) = (self.name_of(input)?, self.name_of(output)?);
            if routes[input].replace(output).is_some_and(|other| other != output) {
                let remedy = "route it once, and choose for each packet with `Worker::send`";
                return refuse(format!("`{name}` is routed to two ports"), remedy);
            }
        }
        Ok(())
    }

    /// The stage that receives from each port.
    fn pollers(&self) -> Result<Vec<Option<usize>>> {
        let mut pollers = vec![None; self.ports.len()];
        for (stage, placement) in self.placements().enumerate() {
            for &port in placement.inputs.iter().flatten() {
                let name = self.name_of(port)?;
                if pollers[port].replace(stage).is_some_and(|other| other != stage) {
                    let remedy = "give one stage more workers, or hand packets on through a ring";
                    return refuse(format!("`{name}` is the input of two stages"), remedy);
                }
            }
        }
        let mut open =
            self.placements().enumerate().filter(|(_, placement)| placement.inputs.is_none());
        let (first, second) = (open.next(), open.next());
        if let Some(((_, one), (_, other))) = first.zip(second) {
            let cause = format!("neither `{}` nor `{}` names its inputs", one.name, other.name);
            return refuse(cause, "call `Stage::inputs` on all stages but one");
        }
        for (poller, port) in
            pollers.iter_mut().zip(&self.ports).filter(|(poller, _)| poller.is_none())
        {
            if port.is_ring {
                let cause = format!("no stage receives from the ring `{}`", port.name);
                return refuse(cause, "name it in `Stage::inputs`");
            }
            *poller = first.map(|(stage, _)| stage);
        }
        Ok(pollers)
    }

    fn count_queues(&mut self, pollers: &[Option<usize>]) {
        let workers: Vec<_> = self.placements().map(|placement| placement.workers as u16).collect();
        let all = workers.iter().sum();
        for ((_, settings), (port, poller)) in
            self.config.ports.iter_mut().zip(self.ports.iter().zip(pollers))
        {
            settings.rx_queues = poller.map_or(0, |stage| workers[stage]);
            // A ring's transmit queue N feeds its receive queue N, so senders share those that are read.
            settings.tx_queues =
                if port.is_ring { settings.rx_queues.min(RING_QUEUES) } else { all };
        }
    }
}
