//! The receive queues, and the RSS parents over them.

use std::sync::Arc;

use pollmode_verbs::{
    Datapath, EthernetReceiver, HashFields, IndirectionTable, Inlet, MemoryRegion, Protocol,
    QueuePair, ReceiveRing, RingShape, WorkQueue,
};

use super::card::Card;
use crate::{Error, PortConfig, Result, RssConfig, RssFields};

/// A queue pair that flows attach to, and the frames that it is for.
pub(super) struct Parent {
    pub(super) pair: Arc<QueuePair>,
    /// The more there are, the higher its flows' priority.
    pub(super) protocols: &'static [Protocol],
}

pub(super) struct Family<R> {
    pub(super) children: Vec<EthernetReceiver<R>>,
    pub(super) parents: Vec<Parent>,
    /// How many of the children, from the first, get traffic.
    pub(super) active: u16,
}

impl<R: ReceiveRing> Family<R> {
    pub(super) fn new(
        path: &impl Datapath<Receiver = R>,
        card: &Card,
        port: u8,
        region: &Arc<MemoryRegion>,
        config: &PortConfig,
        shape: RingShape,
    ) -> Result<Self> {
        let count = config.rx_queues;
        let Some(rss) = config.toeplitz().filter(|_| count > 1) else {
            let children = (0..count)
                .map(|_| EthernetReceiver::plain(path, region, port, shape))
                .collect::<Result<Vec<_>, _>>()?;
            let parents = match children.first().map(EthernetReceiver::inlet) {
                Some(Inlet::Plain(pair)) => vec![Parent { pair: Arc::clone(pair), protocols: &[] }],
                _ => Vec::new(),
            };
            return Ok(Self { children, parents, active: count.min(1) });
        };
        let is_mlx4 = card.capabilities.is_mlx4();
        let active = if is_mlx4 { 1 << count.ilog2() } else { count };
        if is_mlx4 {
            card.context.reserve_mlx4_work_queues(usize::from(count).next_power_of_two())?;
        }
        let children = (0..count)
            .map(|_| EthernetReceiver::child(path, region, shape))
            .collect::<Result<Vec<_>, _>>()?;
        let queue = |child: &EthernetReceiver<R>| {
            if let Inlet::Child(queue) = child.inlet() { Some(Arc::clone(queue)) } else { None }
        };
        let queues: Vec<_> = children.iter().filter_map(queue).take(active.into()).collect();
        let parents = if is_mlx4 {
            vec![mlx4_parent(card, port, &rss, queues)?]
        } else {
            mlx5_parents(card, port, &rss, &queues)?
        };
        Ok(Self { children, parents, active })
    }
}

/// mlx4 hashes every protocol in one queue pair, over a table that is just its queues in order.
fn mlx4_parent(
    card: &Card,
    port: u8,
    rss: &RssConfig,
    queues: Vec<Arc<WorkQueue>>,
) -> Result<Parent> {
    if rss.table.is_some() || !rss.fields.contains(RssFields::IP) {
        let fixed =
            Error::config("a ConnectX-3 has a fixed RSS table, and always hashes IP addresses");
        return Err(fixed.with_remedy("leave the table out, and include `ip` in the fields"));
    }
    let fields = HashFields::IPV4
        | HashFields::IPV6
        | port_fields(rss, Protocol::Tcp)
        | port_fields(rss, Protocol::Udp);
    Ok(Parent { pair: hash_pair(card, port, rss, &table(card, queues)?, fields)?, protocols: &[] })
}

/// mlx5 hashes one IP version and one transport in each queue pair, so covering all takes seven.
fn mlx5_parents(
    card: &Card,
    port: u8,
    rss: &RssConfig,
    queues: &[Arc<WorkQueue>],
) -> Result<Vec<Parent>> {
    use Protocol::{Ipv4, Ipv6, Tcp, Udp};
    const KINDS: [&[Protocol]; 7] =
        [&[Ipv4, Tcp], &[Ipv4, Udp], &[Ipv6, Tcp], &[Ipv6, Udp], &[Ipv4], &[Ipv6], &[]];

    let entries = rss.effective_table(queues.len() as u16).map_err(Error::config)?;
    let spread = table(
        card,
        entries.iter().map(|&queue| Arc::clone(&queues[usize::from(queue)])).collect(),
    )?;
    let first_only = table(card, queues[..1].to_vec())?;
    let parent = |protocols: &'static [Protocol]| {
        let ports =
            protocols.get(1).map_or(HashFields::empty(), |&transport| port_fields(rss, transport));
        let addresses = match protocols.first() {
            _ if ports.is_empty() && !rss.fields.contains(RssFields::IP) => HashFields::empty(),
            Some(Ipv4) => HashFields::IPV4,
            Some(_) => HashFields::IPV6,
            None => HashFields::empty(),
        };
        let table = if addresses.is_empty() { &first_only } else { &spread };
        Ok(Parent { pair: hash_pair(card, port, rss, table, addresses | ports)?, protocols })
    };
    KINDS.into_iter().map(parent).collect()
}

fn port_fields(rss: &RssConfig, transport: Protocol) -> HashFields {
    match transport {
        Protocol::Tcp if rss.fields.contains(RssFields::TCP) => HashFields::TCP,
        Protocol::Udp if rss.fields.contains(RssFields::UDP) => HashFields::UDP,
        _ => HashFields::empty(),
    }
}

fn table(card: &Card, entries: Vec<Arc<WorkQueue>>) -> Result<Arc<IndirectionTable>> {
    let (size, limit) = (entries.len(), card.capabilities.max_table_size);
    if size > limit {
        let large = Error::runtime(format!(
            "RSS needs a table of {size} entries, and the device allows {limit}"
        ));
        return Err(large.with_remedy("use fewer receive queues, or a smaller table"));
    }
    Ok(IndirectionTable::new(entries)?)
}

fn hash_pair(
    card: &Card,
    port: u8,
    rss: &RssConfig,
    table: &Arc<IndirectionTable>,
    fields: HashFields,
) -> Result<Arc<QueuePair>> {
    let lacking = fields - card.capabilities.hash_fields;
    if !lacking.is_empty() {
        return Err(Error::runtime(format!("the device cannot hash {lacking:?}"))
            .with_remedy("leave that out of the RSS fields"));
    }
    Ok(QueuePair::hash(table, port, rss.effective_key().0, fields)?)
}
