//! How many buffers a configuration needs.

use std::cmp::Reverse;
use std::collections::HashSet;

use pollmode_mbuf::{Backing, Placement};
use pollmode_rxq::PARENT_BURST;
use pollmode_txq::STAGED_BURST;

use super::{PortPlan, senders};
use crate::limits::MAX_BUFFERS;
use crate::{Config, Error, MemoryConfig, PoolConfig, PortId, QueueId, Result};

/// A pool has buffers for the transmit rings of this many ports, besides those that it is known to feed. Without
/// a limit, N ports that each have a pool would need memory in proportion to N squared.
const UNFORESEEN_OUTPUTS: usize = 4;

#[derive(Clone, Debug)]
pub(crate) struct PoolPlan {
    pub(crate) config: PoolConfig,
    pub(crate) ports: Vec<PortId>,
}

/// What, besides the ports, decides the size of a pool.
#[derive(Debug, Default)]
pub(crate) struct Sizing {
    memory: MemoryConfig,
    burst: usize,
    workers: usize,
    /// By port, the packets that streams may hold because they share one of its queues.
    in_shared_queues: Vec<usize>,
    /// Each port that streams receive from, with each that they send on.
    routes: HashSet<(PortId, PortId)>,
}

/// Buffers, by where they may be.
struct Demand {
    caches: usize,
    bursts: usize,
    posted: usize,
    /// These only smooth traffic. With too few buffers, the rings never fill.
    rings: usize,
}

impl Sizing {
    pub(super) fn new(config: &Config) -> Self {
        let streams = || config.workers.iter().flat_map(|worker| &worker.streams);
        let depth =
            |queue: QueueId| config.ports[queue.port].1.effective_tx_depth().next_power_of_two();
        let shared_queues = senders(streams()).into_iter().filter(|&(_, senders)| senders > 1);
        let mut in_shared_queues = vec![0; config.ports.len()];
        for (queue, senders) in shared_queues {
            in_shared_queues[queue.port] += senders * depth(queue) + STAGED_BURST;
        }
        let mut positions = std::collections::HashMap::new();
        for (rx, leg, home) in
            streams().filter_map(|stream| Some((stream.rx?, stream.leg?, stream.home_port())))
        {
            let position = positions.entry(rx).and_modify(|position| *position += 1).or_insert(0);
            in_shared_queues[rx.port] += config.burst;
            // Copies come from the output's pool.
            in_shared_queues[home] +=
                config.burst * (config.fan_outs[leg.fan_out].repeats(*position) - 1);
        }
        Self {
            memory: config.memory.clone(),
            burst: config.burst,
            workers: config.workers.len(),
            in_shared_queues,
            routes: streams()
                .filter_map(|stream| Some((stream.rx?.port, stream.tx?.port)))
                .chain(config.routes.iter().copied())
                .collect(),
        }
    }

    /// One pool for each set of ports that can use the same buffers.
    pub(crate) fn pools(&self, ports: &[PortPlan]) -> Result<Vec<PoolPlan>> {
        let mut groups: Vec<Vec<PortId>> = Vec::new();
        for (id, port) in ports.iter().enumerate().filter(|(_, port)| !port.is_closed) {
            // A peer that maps a pool must not see the traffic of other ports in it.
            let shareable = port.needs.buffers.backing == Backing::Private;
            match groups
                .iter_mut()
                .find(|group| shareable && ports[group[0]].needs.buffers == port.needs.buffers)
            {
                Some(group) => group.push(id),
                None => groups.push(vec![id]),
            }
        }
        groups.into_iter().map(|group| self.pool(group, ports)).collect()
    }

    /// The pool for the ports `users`, of `all`.
    pub(crate) fn pool(&self, users: Vec<PortId>, all: &[PortPlan]) -> Result<PoolPlan> {
        let (mut outputs, mut others) = self.fed_and_others(&users, all);
        others.sort_by_key(|&output| Reverse(output.waiting()));
        outputs.extend(others.into_iter().take(UNFORESEEN_OUTPUTS));
        let members: Vec<_> = users.iter().map(|&user| &all[user]).collect();
        Ok(PoolPlan { config: self.pool_of(&members, &outputs)?, ports: users })
    }

    /// The ports on which the packets of `users` are known to be sent, and the rest.
    fn fed_and_others<'a>(
        &self,
        users: &[PortId],
        all: &'a [PortPlan],
    ) -> (Vec<Output<'a>>, Vec<Output<'a>>) {
        let mut is_user = vec![false; all.len()];
        users.iter().for_each(|&user| is_user[user] = true);
        let mut is_fed = is_user.clone();
        self.routes.iter().for_each(|&(from, to)| is_fed[to] |= is_user[from]);
        let mut is_fed = is_fed.into_iter();
        let outputs = all
            .iter()
            .zip(&self.in_shared_queues)
            .map(|(port, &in_shared_queues)| Output { port, in_shared_queues });
        outputs.partition(|_| is_fed.next() == Some(true))
    }

    /// The pool that `members` receive into. Its packets may wait to be sent on any of `all`.
    fn pool_of(&self, members: &[&PortPlan], all: &[Output<'_>]) -> Result<PoolConfig> {
        let (memory, needs) = (&self.memory, members[0].needs.buffers);
        let mut pool = PoolConfig::new(MAX_BUFFERS);
        pool.buffer_size =
            needs.stride.map_or(memory.buffer_size, |stride| stride.try_into().unwrap_or(u16::MAX));
        pool.headroom = pool.headroom.max(needs.headroom);
        pool.stride = needs.stride;
        pool.cache_size = memory.cache_size.max(2 * self.burst as u32);
        pool.placement = Placement::new(memory.hugepages, needs.backing);
        pool.placement.lock = memory.lock;
        pool.check().map_err(Error::config)?;

        let Demand { caches, bursts, posted, rings } = self.demand(&pool, members, all);
        let held = memory.reserved as usize;
        let least = caches + bursts + posted + held;
        pool.buffers = match memory.buffers {
            Some(count) if (count as usize) < least => {
                let held = if held > 0 { format!(" + {held} reserved") } else { String::new() };
                return Err(Error::config(format!(
                    "a pool of {count} buffers is too small: {caches} in caches + {bursts} in bursts + \
                     {posted} for receiving{held} = {least}"
                ))
                .with_remedy("ask for that many, use smaller caches, or leave the size out"));
            }
            Some(count) => count,
            // One more cache is for a thread that is not a worker.
            None => u32::try_from(least + rings + pool.cache_limit())
                .unwrap_or(u32::MAX)
                .saturating_add(memory.spare_buffers),
        };
        pool.check().map_err(Error::config)?;
        Ok(pool)
    }

    /// Whether the ports `users` can work with a pool that exists. Unless its size was chosen by hand, that means
    /// that no full output can hold all of it.
    pub(crate) fn can_use(&self, pool: &PoolConfig, users: &[PortId], all: &[PortPlan]) -> bool {
        let (outputs, _) = self.fed_and_others(users, all);
        let Demand { caches, bursts, posted, rings } =
            self.demand(pool, &users.iter().map(|&user| &all[user]).collect::<Vec<_>>(), &outputs);
        let least = caches + bursts + posted + self.memory.reserved as usize;
        least + if self.memory.buffers.is_none() { rings } else { 0 } <= pool.buffers as usize
    }

    fn demand(&self, pool: &PoolConfig, members: &[&PortPlan], all: &[Output<'_>]) -> Demand {
        let segments_of = |len: usize| len.div_ceil(pool.data_room());
        let usual_frame = members
            .iter()
            .map(|port| port.config.longest_frame().max(port.needs.usual_frame))
            .max();
        let splits = members.iter().map(|port| port.config.split.len().saturating_sub(1)).max();
        let segments =
            (segments_of(usual_frame.unwrap_or(0)) + splits.unwrap_or(0)).max(self.memory.segments);
        let queues =
            |port: &PortPlan| usize::from(port.config.rx_queues.max(port.config.tx_queues));
        let sum = |each: &dyn Fn(&PortPlan) -> usize| {
            members.iter().map(|port| each(port)).sum::<usize>()
        };

        // An application that polls for itself is taken to have a thread for each queue number.
        let most_queues = all.iter().map(|output| queues(output.port)).max().unwrap_or(1);
        let threads = if self.workers > 0 { self.workers } else { most_queues };
        let longest_frame =
            members.iter().map(|port| segments_of(port.needs.longest_frame)).max().unwrap_or(0);
        Demand {
            caches: threads * pool.cache_limit(),
            bursts: sum(&queues) * self.burst * segments,
            posted: sum(&|port| port.needs.rx_packets) * segments + longest_frame,
            rings: (sum(&waiting_for_receive)
                + all.iter().copied().map(Output::waiting).sum::<usize>())
                * segments,
        }
    }
}

impl PortPlan {
    /// The pool that the port would need if it were alone.
    pub(crate) fn own_pool(&self) -> Result<PoolConfig> {
        self.sizing.pool_of(&[self], &[Output { port: self, in_shared_queues: 0 }])
    }
}

fn waiting_for_receive(port: &PortPlan) -> usize {
    if port.has_software_parent() || port.may_get_parent() {
        usize::from(port.config.rx_queues) * port.child_depth() + PARENT_BURST
    } else {
        0
    }
}

/// A port on which a pool's packets may wait to be sent.
#[derive(Clone, Copy)]
struct Output<'a> {
    port: &'a PortPlan,
    in_shared_queues: usize,
}

impl Output<'_> {
    fn waiting(self) -> usize {
        let Self { port, in_shared_queues } = self;
        let may_share = port.shares_tx() || (port.needs.negotiates && port.config.tx_queues > 1);
        let shared_tx = if may_share { port.shared_tx_depth() + STAGED_BURST } else { 0 };
        in_shared_queues
            + port.needs.tx_packets
            + usize::from(port.config.tx_queues) * (shared_tx + STAGED_BURST)
    }
}
