//! A deployment's workers, with counts that outlive them.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use crate::deploy::loader::Boxed;
use crate::deploy::{Deployment, Route, snapshot};
use crate::{Port, Result, Runtime, Stream, WorkerReport, Workers};

/// A worker that takes longer to answer is stalled.
const STALL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Crew {
    workers: Option<Workers>,
    /// By worker, and then by stream.
    routes: Vec<Vec<Route>>,
    /// Each worker's last answer.
    heard: Mutex<Vec<Option<WorkerReport>>>,
    /// What workers that have stopped did for each forward.
    past: HashMap<String, snapshot::Forward>,
}

/// `stream` of a deployment's plan, with the ids that its ports have in the runtime.
pub(super) fn in_runtime(stream: &Stream, ports: &[Port]) -> Stream {
    let [rx, tx] = [stream.rx, stream.tx]
        .map(|end| end.map(|queue| crate::QueueId { port: ports[queue.port].id(), ..queue }));
    Stream { rx, tx, ..*stream }
}

fn routes(deployment: &Deployment, ports: &[Port]) -> Vec<Vec<Route>> {
    let macs: Vec<_> = ports.iter().map(|port| port.info().mac).collect();
    let route = |worker, (stream, &owner): (&Stream, &usize)| {
        let home =
            stream.tx.or(stream.rx).expect("the plan refuses a stream with neither end").port;
        let (forward, peer) =
            (deployment.forwards[owner].name.clone(), deployment.ports[home].peer);
        Route { forward, stream: in_runtime(stream, ports), worker, own: macs[home], peer }
    };
    let workers = deployment.plan.config().workers.iter().zip(&deployment.owners).enumerate();
    workers
        .map(|(index, (worker, owners))| {
            worker.streams.iter().zip(owners).map(|pair| route(index, pair)).collect()
        })
        .collect()
}

/// A deployment's forwarders, made while the old workers still run.
pub(super) struct Recruits {
    routes: Vec<Vec<Route>>,
    forwarders: Vec<Vec<Option<Boxed>>>,
}

impl Recruits {
    /// Makes those that are `wanted`, given their position on their worker and their route.
    fn new(
        deployment: &Deployment,
        ports: &[Port],
        wanted: impl Fn(usize, &Route) -> bool,
    ) -> Self {
        let routes = routes(deployment, ports);
        let make = |position: usize, route: &Route| {
            let forward = &deployment.forwards[deployment.owners[route.worker][position]];
            wanted(position, route).then(|| (forward.make)(route))
        };
        let forwarders = routes.iter().map(|own| {
            own.iter().enumerate().map(|(position, route)| make(position, route)).collect()
        });
        Self { forwarders: forwarders.collect(), routes }
    }

    pub(super) fn all(deployment: &Deployment, ports: &[Port]) -> Self {
        Self::new(deployment, ports, |_, _| true)
    }

    /// The forwards that `old` had have sent their first packets already.
    pub(super) fn following(mut self, old: &Deployment) -> Self {
        for (route, forwarder) in
            self.routes.iter().flatten().zip(self.forwarders.iter_mut().flatten().flatten())
        {
            forwarder.primes = old.forwards.iter().all(|forward| forward.name != route.forward);
        }
        self
    }
}

impl Crew {
    pub(super) fn workers(&self) -> Option<&Workers> {
        self.workers.as_ref()
    }

    pub(super) fn launch(
        &mut self,
        runtime: &Runtime,
        Recruits { routes, forwarders }: Recruits,
    ) -> Result<()> {
        let mut forwarders = forwarders.into_iter().flatten().flatten();
        self.workers =
            Some(runtime.launch(|_| forwarders.next().expect("there is one for each stream"))?);
        (self.heard, self.routes) = (Mutex::new(vec![None; routes.len()]), routes);
        Ok(())
    }

    /// Whether the workers have the streams of `deployment`, and count them under its names.
    pub(super) fn serves(&self, deployment: &Deployment, ports: &[Port]) -> bool {
        let outline = |routes: &[Vec<Route>]| {
            routes
                .iter()
                .flatten()
                .map(|route| (route.worker, route.stream, route.forward.clone()))
                .collect::<Vec<_>>()
        };
        self.workers.is_some() && outline(&self.routes) == outline(&routes(deployment, ports))
    }

    /// Replaces the forwarders that `next` makes differently, between two bursts. Returns whether there were any.
    pub(super) fn retrain(&mut self, old: &Deployment, next: &Deployment, ports: &[Port]) -> bool {
        let differs = |position: usize, route: &Route| {
            let [then, now] = [old, next]
                .map(|each| (&each.forwards[each.owners[route.worker][position]].mode, &each.app));
            then != now || *route != self.routes[route.worker][position]
        };
        let Recruits { routes, forwarders } = Recruits::new(next, ports, differs);
        let any = forwarders.iter().flatten().any(Option::is_some);
        if let Some(workers) = self.workers.as_ref().filter(|_| any) {
            workers.exchange(forwarders);
        }
        self.routes = routes;
        any
    }

    pub(super) fn stop(&mut self) -> Result<()> {
        let outcome = self.workers.take().map(Workers::stop).transpose();
        let heard = self.heard.get_mut().unwrap_or_else(PoisonError::into_inner);
        if let Ok(Some(reports)) = &outcome {
            *heard = reports.iter().cloned().map(Some).collect();
        }
        // The rest of a report stays, for a snapshot after the end.
        for (routes, report) in self.routes.iter().zip(heard.iter_mut()) {
            report.iter_mut().for_each(|report| {
                add(&mut self.past, routes, &std::mem::take(&mut report.streams));
            });
        }
        outcome.map(drop)
    }

    /// Asks the workers, and returns for each whether it is stalled, and its last answer.
    pub(super) fn ask(&self) -> Vec<(bool, Option<WorkerReport>)> {
        let answers = self.workers.as_ref().map(|workers| workers.reports_within(STALL));
        let mut heard = self.heard.lock().unwrap_or_else(PoisonError::into_inner);
        let Some(answers) = answers else {
            return heard.iter().map(|last| (false, last.clone())).collect();
        };
        let update = |(last, answer): (&mut Option<WorkerReport>, Option<WorkerReport>)| {
            let is_stalled = answer.is_none();
            // Another asker may have had a later answer.
            *last = last.take().into_iter().chain(answer).max_by_key(|report| report.elapsed);
            (is_stalled, last.clone())
        };
        heard.iter_mut().zip(answers).map(update).collect()
    }

    /// The counts of each forward, by name, given what [`ask`](Self::ask) returned.
    pub(super) fn totals(
        &self,
        answers: &[(bool, Option<WorkerReport>)],
    ) -> HashMap<String, snapshot::Forward> {
        let mut totals = self.past.clone();
        for (routes, (_, report)) in self.routes.iter().zip(answers) {
            report.iter().for_each(|report| add(&mut totals, routes, &report.streams));
        }
        totals
    }
}

fn add(
    totals: &mut HashMap<String, snapshot::Forward>,
    routes: &[Route],
    streams: &[crate::StreamReport],
) {
    for (route, stream) in routes.iter().zip(streams) {
        let total = totals.entry(route.forward.clone()).or_default();
        total.received += stream.received;
        total.generated += stream.generated;
        total.sent += stream.sent;
        total.dropped += stream.dropped;
        total.consumed += stream.consumed;
    }
}
