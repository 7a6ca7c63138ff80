//! The ports' part of a reload.

use super::pairing;
use crate::deploy::forwarders::in_runtime;
use crate::service::{Outline, printable};
use crate::{Config, Error, Pool, Port, Result, Runtime, logging};

pub(super) fn log_failed_undo(error: &Error) {
    logging::error!("cannot undo the reload: {error}");
}

pub(super) struct Change<'a> {
    old: &'a Outline,
    old_ports: &'a [Port],
    next: &'a Outline,
    /// For each of the next ports, its index among the old ones.
    old_indexes: Vec<Option<usize>>,
    /// The next ports, as far as they have been opened.
    pub(super) ports: Vec<Port>,
    /// The runtime's configuration before the change.
    pub(super) config: Config,
    /// Each old port's pool before the change, and how often it had been started.
    before: Vec<(Pool, u64)>,
    /// The next ports that have been given other rules.
    with_new_rules: Vec<usize>,
}

impl<'a> Change<'a> {
    pub(super) fn new(
        runtime: &Runtime,
        old: &'a Outline,
        old_ports: &'a [Port],
        next: &'a Outline,
    ) -> Result<Self> {
        let old_indexes = pairing::old_indexes(old, next);
        pairing::check_files(old, next, &old_indexes)?;
        pairing::check_moves(old, next, &old_indexes)?;
        let before = old_ports.iter().map(|port| (port.pool(), port.history().starts)).collect();
        Ok(Self {
            old,
            old_ports,
            next,
            old_indexes,
            ports: Vec::new(),
            config: runtime.config(),
            before,
            with_new_rules: Vec::new(),
        })
    }

    pub(super) fn keeps_pools(&self) -> bool {
        self.old_ports.iter().zip(&self.before).all(|(port, (pool, _))| port.pool() == *pool)
    }

    /// Changes the ports, and then runs `rest`. If either fails, the steps are undone in reverse order.
    pub(super) fn apply<T>(
        &mut self,
        runtime: &mut Runtime,
        rest: impl FnOnce(&Runtime, &Self) -> Result<T>,
    ) -> Result<T> {
        let outcome = self.open(runtime).and_then(|config| {
            let leaving: Vec<_> = self.leaving().map(|was| self.old_ports[was].id()).collect();
            let prepared = runtime.prepare(config, &leaving)?;
            self.set_rules(true)?;
            runtime.commit(prepared, |runtime| {
                let started = self
                    .set_rules(false)
                    .and_then(|()| self.added().try_for_each(Port::start_provisionally));
                started
                    .and_then(|()| rest(runtime, self))
                    .inspect_err(|_| self.restore_rules(false))
            })
        });
        outcome.inspect_err(|_| {
            self.restore_rules(true);
            // An error from closing repeats the one that is returned, or no longer matters.
            self.added().for_each(|port| drop(port.close()));
        })
    }

    /// The indexes of the old ports that the new file does not have.
    fn leaving(&self) -> impl Iterator<Item = usize> {
        (0..self.old_ports.len()).filter(|&was| !self.old_indexes.contains(&Some(was)))
    }

    fn added(&self) -> impl Iterator<Item = &Port> {
        let ports = self.ports.iter().zip(&self.old_indexes);
        ports.filter_map(|(port, was)| was.is_none().then_some(port))
    }

    /// Opens the new ports, and returns the next configuration with the ids that the runtime uses.
    fn open(&mut self, runtime: &mut Runtime) -> Result<Config> {
        let mut config = self.next.plan.config().clone();
        for (was, (device, settings)) in self.old_indexes.iter().zip(&config.ports) {
            let id = match *was {
                Some(was) => self.old_ports[was].id(),
                None => runtime.attach(device.clone(), settings.clone())?,
            };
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
        let Some(was) = self.old_indexes[position] else { return true };
        let (was, is) = (&self.old.plan.ports[was].config, &self.next.plan.ports[position].config);
        is.rx_queues < was.rx_queues
            || (is.rx_queues == was.rx_queues && (is.filter.isolated || !was.filter.isolated))
    }

    fn set_rules(&mut self, first: bool) -> Result<()> {
        for (position, entry) in self.next.ports.iter().enumerate() {
            let had = self.old_indexes[position]
                .map(|was| self.old.ports[was].rules_among(self.old_ports));
            let rules = entry.rules_among(&self.ports);
            if self.rules_go_first(position) == first && had.unwrap_or_default() != rules {
                let name = format!("port `{}`", printable(&entry.name));
                self.ports[position].set_rules(rules).map_err(|error| error.about(name))?;
                self.with_new_rules.push(position);
            }
        }
        Ok(())
    }

    fn restore_rules(&self, first: bool) {
        let with_new_rules =
            self.with_new_rules.iter().filter(|&&position| self.rules_go_first(position) == first);
        for was in with_new_rules.filter_map(|&position| self.old_indexes[position]) {
            let restored =
                self.old_ports[was].set_rules(self.old.ports[was].rules_among(self.old_ports));
            restored.unwrap_or_else(|error| log_failed_undo(&error));
        }
    }

    /// Closes the ports that are left over, and returns a line for each change to a port.
    pub(super) fn finish(self, runtime: &mut Runtime) -> Vec<String> {
        let mut lines = Vec::new();
        let mut report =
            |name: &str, what: &str| lines.push(format!("port `{}` {what}", printable(name)));
        for (position, (port, entry)) in self.ports.iter().zip(&self.next.ports).enumerate() {
            let Some(was) = self.old_indexes[position] else {
                report(&entry.name, "is new");
                continue;
            };
            if port.history().starts != self.before[was].1 {
                report(&entry.name, "has restarted");
            } else if self.old.plan.ports[was].config != self.next.plan.ports[position].config
                || self.old.plan.ports[was]
                    .device
                    .args()
                    .ne(self.next.plan.ports[position].device.args())
            {
                report(&entry.name, "has changed in place");
            }
            if self.with_new_rules.contains(&position) {
                report(&entry.name, "has other rules");
            }
        }
        for was in self.leaving() {
            let (port, entry) = (&self.old_ports[was], &self.old.ports[was]);
            runtime.note_closed(port.close());
            let stats = port.stats();
            let dropped = stats.rx.total_dropped() + stats.tx.total_dropped();
            let (received, sent) = (stats.rx.packets, stats.tx.packets);
            let counts = format!("received {received}, sent {sent} and dropped {dropped}");
            report(&entry.name, &format!("is closed, having {counts}"));
        }
        lines
    }
}
