//! Changing a service to what its file says now.
//!
//! All that can fail is done while the old workers go on forwarding, and each such step can be undone. The
//! workers change last, and only then are the ports that the file no longer has closed.

use std::sync::Arc;

use super::change::{Change, cannot_undo};
use super::crew::Recruits;
use super::{Engine, Shared, watch_for_eof};
use crate::deploy::Deployment;
use crate::{Clock, Config, Error, Result, Runtime};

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

        let mut change = Change::new(&engine.runtime, &old, &old_ports, &next)?;
        let changed = change.apply(&mut engine.runtime, |runtime, change| {
            Ok((watch_for_eof(&next, runtime)?, self.change_workers(runtime, change, &next)?))
        });
        if changed.is_err() && self.live().crew.workers().is_none() {
            let recruits = Recruits::all(&old, &old_ports).following(&old);
            self.live_mut()
                .crew
                .launch(&engine.runtime, recruits)
                .unwrap_or_else(|error| cannot_undo(&error));
        }
        let (eof, workers) = changed.inspect_err(|_| engine.runtime.release_pools())?;
        engine.eof = eof;

        let mut lines = change.finish();
        engine.runtime.release_pools();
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
        let stays = change.keeps_pools()
            && settings(&change.config) == settings(runtime.plan().config())
            && self.live().crew.serves(next, &change.ports);
        let recruits = (!stays).then(|| Recruits::all(next, &change.ports).following(change.old));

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
