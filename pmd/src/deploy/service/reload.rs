//! Changing a service to what its file says now.
//!
//! All that can fail is done while the old workers go on forwarding, and each such step can be undone. The
//! workers change last, and only then are the ports that the file no longer has closed.

use std::sync::Arc;

use super::crew::{Recruits, in_runtime};
use super::{Engine, Shared, check_rule_places, watch_for_eof};
use crate::deploy::{Deployment, printable};
use crate::{Clock, Config, Error, Port, Result, Runtime};

impl Shared {
    pub(in crate::deploy) fn reload(self: &Arc<Self>) -> Result<Vec<String>> {
        let mut engine = self.engine();
        let engine = engine.as_mut().ok_or_else(|| Error::runtime("the service has stopped"))?;
        let outcome = self.change(engine);
        match &outcome {
            Ok(changes) if changes.is_empty() => log::info!("reloaded: nothing has changed"),
            Ok(changes) => log::info!("reloaded: {}", changes.join("; ")),
            Err(error) => {
                log::error!("the reload is refused, and the old configuration goes on: {error}");
            }
        }
        let mut reloads = self.reloads();
        *if outcome.is_ok() { &mut reloads.applied } else { &mut reloads.refused } += 1;
        reloads.last_time = Some(Clock::system().now().as_secs_f64());
        reloads.last_error = outcome.as_ref().err().map(Error::to_string);
        outcome
    }

    fn change(self: &Arc<Self>, engine: &mut Engine) -> Result<Vec<String>> {
        let (old, old_ports) = self.ports();
        if !old.path.is_file() && old.path.exists() {
            return Err(Error::config(
                "the configuration did not come from a file, so it cannot be read again",
            )
            .with_remedy("restart instead"));
        }
        let next = Arc::new(old.loader.load(&old.path)?);
        self.check_health().map_err(|error| error.with_remedy("restart instead"))?;
        #[cfg(feature = "metrics")]
        let metrics = (next.metrics != old.metrics)
            .then(|| {
                next.metrics
                    .map(|address| {
                        crate::deploy::metrics::serve(crate::deploy::metrics::bind(address)?, self)
                    })
                    .transpose()
            })
            .transpose()?;

        let mut change = Change::new(&engine.runtime, &old, &old_ports, &next);
        let changed = change.apply(&mut engine.runtime, |runtime, change| {
            Ok((watch_for_eof(&next, runtime)?, self.change_workers(runtime, change, &next)?))
        });
        if changed.is_err() && self.live().crew.workers().is_none() {
            let recruits = Recruits::all(&old, &old_ports);
            self.live_mut()
                .crew
                .launch(&engine.runtime, recruits)
                .unwrap_or_else(|error| cannot_undo(&error));
        }
        let (eof, workers) = changed?;
        engine.eof = eof;

        let mut lines = change.finish();
        lines.extend(workers.map(str::to_owned));
        #[cfg(feature = "metrics")]
        if let Some(door) = metrics {
            engine.metrics = door;
            lines.push("the metrics endpoint has changed".to_owned());
        }
        Ok(lines)
    }

    /// Returns what was done to them.
    fn change_workers(
        &self,
        runtime: &Runtime,
        change: &Change<'_>,
        next: &Arc<Deployment>,
    ) -> Result<Option<&'static str>> {
        let settings = |config: &Config| {
            (
                config.burst,
                config.idle,
                config.workers.iter().map(|worker| worker.cpus.clone()).collect::<Vec<_>>(),
            )
        };
        // A worker makes packets from the pools that it was launched with.
        let has_same_pools = change
            .old_ports
            .iter()
            .map(Port::pool)
            .eq(change.before.iter().map(|before| before.pool.clone()));
        let stays = has_same_pools
            && settings(&change.config) == settings(runtime.plan().config())
            && self.live().crew.serves(next, &change.ports);
        let recruits = (!stays).then(|| Recruits::all(next, &change.ports));

        let mut live = self.live_mut();
        let done = if let Some(recruits) = recruits {
            live.crew.stop()?;
            live.crew.launch(runtime, recruits)?;
            Some("the workers have restarted")
        } else {
            live.crew
                .retrain(change.old, next, &change.ports)
                .then_some("modes have changed in place")
        };
        (live.deployment, live.ports) = (Arc::clone(next), change.ports.clone());
        Ok(done)
    }
}

fn cannot_undo(error: &Error) {
    log::error!("cannot undo the reload: {error}");
}

/// The ports' part of a reload.
struct Change<'a> {
    old: &'a Deployment,
    old_ports: &'a [Port],
    next: &'a Deployment,
    /// For each of the next ports, its place among the old ones.
    origins: Vec<Option<usize>>,
    /// The next ports, as far as they have been opened.
    ports: Vec<Port>,
    /// The runtime's, before the change.
    config: Config,
    before: Vec<Before>,
    /// The next ports that have been given other rules.
    ruled: Vec<usize>,
}

/// What an old port was like.
struct Before {
    pool: crate::Pool,
    starts: u64,
}

impl<'a> Change<'a> {
    fn new(
        runtime: &Runtime,
        old: &'a Deployment,
        old_ports: &'a [Port],
        next: &'a Deployment,
    ) -> Self {
        let by_name = |entry: &crate::deploy::PortEntry| {
            old.ports.iter().position(|earlier| earlier.name == entry.name)
        };
        let mut origins: Vec<_> = next.ports.iter().map(by_name).collect();
        // A port that was only renamed must not be open twice, or its frames would be forwarded twice.
        for (position, port) in next.plan.ports.iter().enumerate() {
            let is_same = |&earlier: &usize| {
                let was = &old.plan.ports[earlier];
                !origins.contains(&Some(earlier))
                    && was.driver.name() == port.driver.name()
                    && was.device.args().eq(port.device.args())
            };
            origins[position] = origins[position].or_else(|| (0..old.ports.len()).find(is_same));
        }
        let before = old_ports
            .iter()
            .map(|port| Before { pool: port.pool(), starts: port.info().history.starts })
            .collect();
        Self {
            old,
            old_ports,
            next,
            origins,
            ports: Vec::new(),
            config: runtime.config(),
            before,
            ruled: Vec::new(),
        }
    }

    /// Changes the ports, and then runs `rest`. If either fails, the steps are taken back, the last first.
    fn apply<T>(
        &mut self,
        runtime: &mut Runtime,
        rest: impl FnOnce(&Runtime, &Self) -> Result<T>,
    ) -> Result<T> {
        let outcome = self.open(runtime).and_then(|config| {
            self.set_rules(true)?;
            runtime.reconfigure_and(config, |runtime| {
                let started =
                    self.set_rules(false).and_then(|()| self.added().try_for_each(Port::start));
                let outcome = started
                    .and_then(|()| check_rule_places(self.next, &self.ports))
                    .and_then(|()| rest(runtime, self));
                outcome.inspect_err(|_| self.restore_rules(false))
            })
        });
        outcome.inspect_err(|_| {
            self.restore_rules(true);
            // Its failure is the one that is being undone, or no longer matters.
            self.added().for_each(|port| drop(port.close()));
        })
    }

    fn added(&self) -> impl Iterator<Item = &Port> {
        self.ports
            .iter()
            .zip(&self.origins)
            .filter(|(_, origin)| origin.is_none())
            .map(|(port, _)| port)
    }

    /// Opens the new ports, and returns the next configuration with the ids that the runtime uses.
    fn open(&mut self, runtime: &mut Runtime) -> Result<Config> {
        let mut config = self.next.plan.config().clone();
        for (origin, (device, settings)) in self.origins.iter().zip(&config.ports) {
            let id = origin.map_or_else(
                || runtime.attach(device.clone(), settings.clone()),
                |origin| Ok(self.old_ports[origin].id()),
            )?;
            self.ports.push(runtime.ports()[id].clone());
        }
        let wanted = std::mem::replace(&mut config.ports, runtime.config().ports);
        self.ports.iter().zip(wanted).for_each(|(port, wanted)| config.ports[port.id()] = wanted);
        for stream in config.workers.iter_mut().flat_map(|worker| &mut worker.streams) {
            *stream = in_runtime(stream, &self.ports);
        }
        Ok(config)
    }

    /// Whether a port gets its rules before its other settings. They must fit its queues at every moment, and
    /// an isolated port admits nothing without them.
    fn rules_go_first(&self, position: usize) -> bool {
        let Some(origin) = self.origins[position] else { return true };
        let (was, is) =
            (&self.old.plan.ports[origin].config, &self.next.plan.ports[position].config);
        is.rx_queues < was.rx_queues
            || (is.rx_queues == was.rx_queues && (is.filter.isolated || !was.filter.isolated))
    }

    fn set_rules(&mut self, first: bool) -> Result<()> {
        for (position, entry) in self.next.ports.iter().enumerate() {
            let had =
                self.origins[position].map_or(&[][..], |origin| &self.old.ports[origin].rules);
            if self.rules_go_first(position) == first && had != entry.rules {
                let name = format!("port `{}`", printable(&entry.name));
                self.ports[position]
                    .set_rules(entry.rules.iter().cloned())
                    .map_err(|error| error.about(name))?;
                self.ruled.push(position);
            }
        }
        Ok(())
    }

    fn restore_rules(&self, first: bool) {
        let ruled = self.ruled.iter().filter(|&&position| self.rules_go_first(position) == first);
        for origin in ruled.filter_map(|&position| self.origins[position]) {
            let restored =
                self.old_ports[origin].set_rules(self.old.ports[origin].rules.iter().cloned());
            restored.unwrap_or_else(|error| cannot_undo(&error));
        }
    }

    /// Closes the ports that are left over, and says what became of each.
    fn finish(self) -> Vec<String> {
        let mut lines = Vec::new();
        let mut tell =
            |name: &str, what: &str| lines.push(format!("port `{}` {what}", printable(name)));
        for (position, (port, entry)) in self.ports.iter().zip(&self.next.ports).enumerate() {
            let Some(origin) = self.origins[position] else {
                tell(&entry.name, "is new");
                continue;
            };
            if port.info().history.starts != self.before[origin].starts {
                tell(&entry.name, "has restarted");
            } else if self.old.plan.ports[origin].config != self.next.plan.ports[position].config {
                tell(&entry.name, "has changed in place");
            }
            if self.ruled.contains(&position) {
                tell(&entry.name, "has other rules");
            }
        }
        for (_, (port, entry)) in self
            .old_ports
            .iter()
            .zip(&self.old.ports)
            .enumerate()
            .filter(|(origin, _)| !self.origins.contains(&Some(*origin)))
        {
            port.close().unwrap_or_else(|error| log::error!("{error}"));
            let stats = port.stats();
            let dropped = stats.rx.total_dropped() + stats.tx.total_dropped();
            tell(
                &entry.name,
                &format!(
                    "is closed, having received {}, sent {} and dropped {dropped}",
                    stats.rx.packets, stats.tx.packets
                ),
            );
        }
        lines
    }
}
