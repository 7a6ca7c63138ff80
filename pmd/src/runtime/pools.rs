//! Mapping a plan's pools, near those who use them.

use crate::{Error, Hugepages, Pages, Plan, Pool, Result, node_of_cpu};

/// Maps the pools, and returns each port's. `device_nodes` has the NUMA node of each port's device.
pub(super) fn map(plan: &Plan, device_nodes: &[Option<u32>]) -> Result<Vec<Pool>> {
    let first_cpu = plan.config.workers.first().and_then(|worker| worker.cpus.first());
    let mut by_port = vec![None; plan.ports.len()];
    for planned in &plan.pools {
        let mut config = planned.config.clone();
        if plan.config.memory.numa {
            let device_node = planned.ports.iter().find_map(|&port| device_nodes[port]);
            config.placement.node = device_node.or_else(|| node_of_cpu(*first_cpu?));
        }
        let about = format!("a pool of {} buffers", config.count);
        let pool = Pool::new(config).map_err(|error| Error::runtime(error).about(&about))?;
        if pool.region().pages() == Pages::Ordinary
            && plan.config.memory.hugepages == Hugepages::Prefer
        {
            log::warn!(
                "too few hugepages are free, so {about} uses ordinary pages; for full speed add {} MiB of them \
                 with `sysctl vm.nr_hugepages`",
                pool.region().size().next_multiple_of(2 << 20) >> 20
            );
        }
        for &port in &planned.ports {
            by_port[port] = Some(pool.clone());
        }
    }
    Ok(by_port.into_iter().map(|pool| pool.expect("the plan puts each port in a pool")).collect())
}
