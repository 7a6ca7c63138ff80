//! Making the forwarder of each of a deployment's streams.

use super::loader::Boxed;
use super::{Deployment, Route, Running};
use crate::{Port, Result, Runtime, Stream, Workers};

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
            (deployment.outline.forwards[owner].name.clone(), deployment.outline.ports[home].peer);
        Route { forward, stream: in_runtime(stream, ports), worker, own: macs[home], peer }
    };
    let workers =
        deployment.outline.plan.config().workers.iter().zip(&deployment.outline.owners).enumerate();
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
            let make = &deployment.makers[deployment.outline.owners[route.worker][position]];
            wanted(position, route).then(|| make(route))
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
            forwarder.primes =
                old.outline.forwards.iter().all(|forward| forward.name != route.forward);
        }
        self
    }

    /// Starts workers for them all.
    pub(super) fn launch(self, runtime: &Runtime) -> Result<(Workers, Vec<Vec<Route>>)> {
        let mut forwarders = self.forwarders.into_iter().flatten().flatten();
        let workers =
            runtime.launch(|_| forwarders.next().expect("there is one for each stream"))?;
        Ok((workers, self.routes))
    }
}

impl Running {
    /// Whether the workers have the streams of `next`, and count them under its names.
    pub(super) fn serves(&self, next: &Deployment, ports: &[Port]) -> bool {
        let shape = |routes: &[Vec<Route>]| -> Vec<_> {
            let routes = routes.iter().flatten();
            routes.map(|route| (route.worker, route.stream, route.forward.clone())).collect()
        };
        shape(&self.routes) == shape(&routes(next, ports))
    }

    /// Replaces the forwarders that `next` makes differently, between two bursts. Returns whether there were any.
    pub(super) fn retrain(&mut self, workers: &Workers, next: &Deployment, ports: &[Port]) -> bool {
        let differs = |position: usize, route: &Route| {
            let [then, now] =
                [&*self.deployment, next].map(|Deployment { outline, app, .. }| {
                    (&outline.forwards[outline.owners[route.worker][position]].mode, app)
                });
            then != now || *route != self.routes[route.worker][position]
        };
        let Recruits { routes, forwarders } = Recruits::new(next, ports, differs);
        let any = forwarders.iter().flatten().any(Option::is_some);
        if any {
            workers.exchange(forwarders);
        }
        self.routes = routes;
        any
    }
}
