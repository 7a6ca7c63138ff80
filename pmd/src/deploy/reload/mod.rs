//! Changing a service to what its file says now.
//!
//! All that can fail is done while the old workers go on forwarding, and each such step can be undone. The
//! workers change last, and only then are the ports that the file no longer has closed.

mod change;
mod pairing;

use std::sync::Arc;

use change::{Change, log_failed_undo};

use super::forwarders::{self, Assignments, Forwarders};
use super::{Assignment, Deployment};
use crate::base::error::refuse;
#[cfg(feature = "metrics")]
use crate::service::metrics;
use crate::service::{Outline, Reload, Resources, Shared, watch_for_eof};
use crate::worker::Waits;
use crate::{Config, Port, Result, Runtime};

/// The deployment that a service is running.
pub(super) struct Running {
    pub(super) deployment: Deployment,
    pub(super) assignments: Assignments,
}

impl Reload for Running {
    fn reload(&self, service: &Arc<Shared>, resources: &mut Resources) -> Result<Vec<String>> {
        let (old, old_ports) = (&self.deployment, service.ports().1);
        if !old.outline.path.is_file() && old.outline.path.exists() {
            let cause = "the configuration did not come from a file, so it cannot be read again";
            return refuse(cause, "restart instead");
        }
        let next = old.loader.load(&old.outline.path)?;
        service.check_health().map_err(|error| error.with_remedy("restart instead"))?;
        #[cfg(feature = "metrics")]
        let metrics = (next.outline.metrics != old.outline.metrics)
            .then(|| {
                let serve = |address| metrics::serve(metrics::bind(address)?, service);
                next.outline.metrics.map(serve).transpose()
            })
            .transpose()?;

        keep_returned_outputs(&old.outline, &old_ports);
        let mut change = Change::new(&resources.runtime, &old.outline, &old_ports, &next.outline)?;
        let changed = change.apply(&mut resources.runtime, |runtime, change| {
            next.check_rule_places(&change.ports)?;
            let eof = watch_for_eof(&next.outline, runtime)?;
            Ok((eof, self.change_workers(service, runtime, change, &next)?))
        });
        if changed.is_err() && service.workers().get().is_none() {
            match Forwarders::all(old, &old_ports).following(old).launch(&resources.runtime) {
                Ok(workers) => service.workers_mut().restart(workers),
                Err(error) => log_failed_undo(&error),
            }
        }
        let (mut eof, (workers, assignments)) = changed?;
        for port in &change.ports {
            // Nothing can be undone now. The port keeps its failure, and the service reports it.
            let _ = port.state().begin_outputs();
        }

        let mut lines = change.finish(&mut resources.runtime);
        eof.iter_mut().zip(&resources.eof).for_each(|(eof, earlier)| eof.take_over(earlier));
        resources.eof = eof;
        lines.extend(workers.map(str::to_owned));
        #[cfg(feature = "metrics")]
        if let Some(listener) = metrics {
            resources.metrics = listener;
            lines.push("the metrics endpoint has changed".to_owned());
        }
        resources.reloader = Some(Arc::new(Self { deployment: next, assignments }));
        Ok(lines)
    }
}

/// An output that has waited out its delay must not be taken out again by a longer one.
fn keep_returned_outputs(old: &Outline, ports: &[Port]) {
    let directions = old.forwards.iter().flat_map(|forward| &forward.directions);
    let mut delays = vec![None; ports.len()];
    for (&port, share) in directions.flat_map(|it| it.outputs.iter().zip(&it.shares)) {
        delays[port] = delays[port].max(Some(share.return_after));
    }
    let now = old.plan.config().clock.steady();
    for (port, delay) in ports.iter().zip(delays) {
        delay.into_iter().for_each(|delay| port.live_status().forget_loss_after(delay, now));
    }
}

impl Running {
    /// Restarts the workers, or replaces their forwarders in place. Returns the line that reports it.
    fn change_workers(
        &self,
        service: &Shared,
        runtime: &Runtime,
        change: &Change<'_>,
        next: &Deployment,
    ) -> Result<(Option<&'static str>, Assignments)> {
        let settings = |config: &Config| {
            let cpus: Vec<_> = config.workers.iter().map(|worker| worker.cpus.clone()).collect();
            (config.burst, config.idle, cpus, config.fan_outs.clone())
        };
        // A worker makes packets from the pools that it was launched with.
        let keeps_workers = change.keeps_pools()
            && settings(&change.config) == settings(runtime.plan().config())
            && service.workers().get().is_some_and(|old| old.waits == Waits::new(runtime))
            && self.has_streams_of(next, &change.ports);

        // A mode may use its service, so it is neither made nor waited for under the write lock.
        let (outline, ports) = (Arc::clone(&next.outline), change.ports.clone());
        if keeps_workers {
            let Forwarders { by_worker, assignments } =
                Forwarders::new(next, &ports, |position, assignment| {
                    self.must_replace(next, position, assignment)
                });
            let any = by_worker.iter().flatten().any(Option::is_some);
            let held =
                service.workers().get().filter(|_| any).map(|workers| workers.exchange(by_worker));
            let mut set = service.workers_mut();
            set.count_held(&held.unwrap_or_default());
            (set.outline, set.ports) = (outline, ports);
            return Ok((any.then_some("modes have changed in place"), assignments));
        }
        let mut forwarders = Forwarders::all(next, &ports).following(&self.deployment);
        if let Some(workers) = service.workers().get() {
            workers.keep_unsent();
            workers.dismiss();
        }
        let mut set = service.workers_mut();
        set.stop()?;
        let workers = forwarders.launch(runtime)?;
        (set.outline, set.ports) = (outline, ports);
        set.restart(workers);
        Ok((Some("the workers have restarted"), forwarders.assignments))
    }

    /// Whether the workers have the streams of `next`, and count them under its names.
    fn has_streams_of(&self, next: &Deployment, ports: &[Port]) -> bool {
        let key = |each: &Assignment| (each.worker, each.stream, each.forward.clone());
        let next = forwarders::assignments(&next.outline, ports);
        self.assignments.iter().flatten().map(key).eq(next.iter().flatten().map(key))
    }

    /// Whether `next` makes another forwarder for the stream at `position` on its worker.
    fn must_replace(&self, next: &Deployment, position: usize, assignment: &Assignment) -> bool {
        let [old, new] = [&self.deployment, next].map(|Deployment { outline, app, .. }| {
            (&outline.forwards[outline.owners[assignment.worker][position]].mode, app)
        });
        old != new || *assignment != self.assignments[assignment.worker][position]
    }
}
