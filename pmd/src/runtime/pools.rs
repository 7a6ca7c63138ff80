//! Mapping a plan's pools, near those who use them.

use crate::plan::{PoolPlan, Sizing};
use crate::{Error, Hugepages, Pages, Phase, Plan, Pool, Port, PortId, Result, node_of_cpu};

/// Maps the pools, and returns each port's. `device_nodes` has the NUMA node of each port's device.
pub(super) fn map_all(plan: &Plan, device_nodes: &[Option<u32>]) -> Result<Vec<Pool>> {
    let mut by_port = vec![None; plan.ports.len()];
    for planned in &plan.pools {
        let pool = map(plan, planned, |port| device_nodes[port])?;
        planned.ports.iter().for_each(|&port| by_port[port] = Some(pool.clone()));
    }
    Ok(by_port.into_iter().map(|pool| pool.expect("the plan puts each port in a pool")).collect())
}

/// The pool for each of `ports` under a new plan. A started port must restart to change its pool, so
/// it keeps one that will do.
pub(super) fn adapt(plan: &Plan, ports: &[Port]) -> Result<Vec<Pool>> {
    let (mut pools, sizing): (Vec<_>, _) =
        (ports.iter().map(Port::pool).collect(), Sizing::new(&plan.config));
    for planned in &plan.pools {
        let (group, wanted) = (&planned.ports, &planned.config);
        let will_do = |&port: &PortId| {
            let sharers = group.iter().filter(|&&other| pools[other] == pools[port]);
            let members: Vec<_> = sharers.map(|&other| &plan.ports[other]).collect();
            pools[port].config().buffer_size == wanted.buffer_size
                && sizing.can_use(pools[port].config(), &members)
        };
        let is_ideal = |&port: &PortId| {
            pools[port] == pools[group[0]] && pools[port].config().count >= wanted.count
        };
        let is_started = |&port: &PortId| ports[port].state().phase != Phase::Stopped;
        if !group.iter().all(will_do)
            || !(group.iter().all(is_ideal) || group.iter().any(is_started))
        {
            let pool = map(plan, planned, |port| ports[port].info().node)?;
            group.iter().for_each(|&port| pools[port] = pool.clone());
        }
    }
    Ok(pools)
}

pub(super) fn map(
    plan: &Plan,
    planned: &PoolPlan,
    node_of: impl Fn(PortId) -> Option<u32>,
) -> Result<Pool> {
    let mut config = planned.config.clone();
    if plan.config.memory.numa {
        let first_cpu = plan.config.workers.first().and_then(|worker| worker.cpus.first());
        let device_node = planned.ports.iter().find_map(|&port| node_of(port));
        config.placement.node = device_node.or_else(|| node_of_cpu(*first_cpu?));
    }
    let about = format!("a pool of {} buffers", config.count);
    let pool = Pool::new(config).map_err(|error| Error::runtime(error).about(&about))?;
    if pool.region().pages() == Pages::Ordinary && plan.config.memory.hugepages == Hugepages::Prefer
    {
        log::warn!(
            "too few hugepages are free, so {about} uses ordinary pages; for full speed add {} MiB of them \
             with `sysctl vm.nr_hugepages`",
            pool.region().size().next_multiple_of(2 << 20) >> 20
        );
    }
    Ok(pool)
}
