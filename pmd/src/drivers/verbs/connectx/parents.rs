//! The receive queues, and the RSS parents (hash queue pairs) over them.

use std::sync::Arc;

use pollmode_verbs::{
    Capabilities, Datapath, EthernetReceiver, HashFields, IndirectionTable, MemoryRegion,
    QueuePair, RingShape, RxTarget,
};

use super::card::Card;
use super::flow_type::FlowType;
use crate::{Error, PortConfig, Result, RssConfig, RssFields, RssKey};

/// A queue pair that flows attach to, and the frames that it is for.
#[derive(Clone)]
pub(super) struct Parent {
    pub(super) pair: Arc<QueuePair>,
    pub(super) kind: FlowType,
}

/// The settings of a hash queue pair. Parents with equal settings are interchangeable.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct HashQpSettings {
    table: Vec<u16>,
    key: [u8; 40],
    fields: HashFields,
}

impl HashQpSettings {
    /// The same, over the packet inside a tunnel.
    pub(super) fn inner(mut self) -> Self {
        self.fields.set(HashFields::INNER, !self.fields.is_empty());
        self
    }
}

/// The receive queues, as parents see them. They are work queues, or without RSS, plain queue pairs.
pub(super) struct RxQueueSet {
    targets: Vec<RxTarget>,
    port: u8,
    capabilities: Capabilities,
}

impl RxQueueSet {
    pub(super) fn new<P: Datapath>(
        path: &P,
        card: &Card,
        port: u8,
        region: &Arc<MemoryRegion>,
        config: &PortConfig,
        shape: RingShape,
    ) -> Result<(Self, Vec<EthernetReceiver<P::Receiver>>)> {
        let (count, spreads) = (usize::from(config.rx_queues), spreads(config));
        if spreads && card.capabilities.is_mlx4() {
            card.context.reserve_mlx4_work_queues(count.next_power_of_two())?;
        }
        let child = |_| {
            if spreads {
                EthernetReceiver::child(path, region, shape)
            } else {
                EthernetReceiver::plain(path, region, port, shape)
            }
        };
        let children = (0..count).map(child).collect::<Result<Vec<_>, _>>()?;
        let targets = children.iter().map(|child| child.target().clone()).collect();
        Ok((Self { targets, port, capabilities: card.capabilities }, children))
    }

    pub(super) fn is_mlx4(&self) -> bool {
        self.capabilities.is_mlx4()
    }

    pub(super) fn queues(&self) -> u16 {
        self.targets.len() as u16
    }

    /// Whether parents over these queues can do what `config` asks.
    pub(super) fn supports(&self, config: &PortConfig) -> bool {
        self.can_spread() || !spreads(config)
    }

    fn can_spread(&self) -> bool {
        matches!(self.targets.first(), Some(RxTarget::Child(_)))
    }

    /// The port's own parents, and how many of the queues, from the first, they lead to.
    pub(super) fn parents(&self, config: &PortConfig) -> Result<(Vec<Parent>, u16)> {
        let (settings, active) = match config
            .toeplitz()
            .filter(|rss| self.can_spread() && !rss.fields.is_empty())
        {
            None if self.targets.is_empty() => (Vec::new(), 0),
            None => (vec![(FlowType::ANY, self.only(0))], 1),
            Some(rss) if self.is_mlx4() && rss.table.is_some() => return Err(fixed_table()),
            Some(rss) => {
                let active =
                    if self.is_mlx4() { 1 << self.queues().ilog2() } else { self.queues() };
                (self.spreading(&rss, &(0..active).collect::<Vec<_>>(), &FlowType::ALL)?, active)
            }
        };
        let parent = |(kind, settings): &(FlowType, HashQpSettings)| {
            Ok(Parent { pair: self.make(settings)?, kind: *kind })
        };
        Ok((settings.iter().map(parent).collect::<Result<_>>()?, active))
    }

    /// A parent that leads to one queue.
    pub(super) fn only(&self, queue: u16) -> HashQpSettings {
        let fields =
            if self.is_mlx4() { HashFields::IPV4 | HashFields::IPV6 } else { HashFields::empty() };
        HashQpSettings { table: vec![queue], key: RssKey::default().0, fields }
    }

    /// Parents that spread frames of these `kinds` over `queues` just as software would, the most specific first.
    pub(super) fn spreading(
        &self,
        rss: &RssConfig,
        queues: &[u16],
        kinds: &[FlowType],
    ) -> Result<Vec<(FlowType, HashQpSettings)>> {
        if !self.can_spread() {
            return match queues {
                [queue] => Ok(vec![(FlowType::ANY, self.only(*queue))]),
                _ => Err(Error::config("the port was started without RSS")),
            };
        }
        let key = rss.effective_key().0;
        if self.is_mlx4() {
            // One queue pair hashes every protocol, over a table that is just its queues in order.
            let (first, count) = (queues[0], queues.len() as u16);
            if !count.is_power_of_two()
                || first % count != 0
                || !queues.iter().copied().eq(first..first + count)
            {
                return Err(Error::config(
                    "a ConnectX-3 spreads only over an aligned power of two of queues in a row",
                ));
            }
            let mut done = RssFields::IP;
            for transport in [RssFields::TCP, RssFields::UDP] {
                done.set(transport, rss.fields.intersects(transport));
            }
            if kinds.iter().any(|kind| kind.hash_fields(done) != kind.hash_fields(rss.fields)) {
                return Err(fixed_table());
            }
            let fields = FlowType::ALL.iter().map(|kind| kind.hash_fields(done)).collect();
            return Ok(vec![(
                FlowType::ANY,
                HashQpSettings { table: queues.to_vec(), key, fields },
            )]);
        }
        // mlx5 hashes one IP version and one transport in each queue pair, so covering all takes seven.
        let entries = rss.effective_table(queues.len() as u16).map_err(Error::config)?;
        let table: Vec<_> = entries.iter().map(|&nth| queues[usize::from(nth)]).collect();
        let settings = |&kind: &FlowType| match kind.hash_fields(rss.fields) {
            fields if fields.is_empty() => (kind, self.only(queues[0])),
            fields => (kind, HashQpSettings { table: table.clone(), key, fields }),
        };
        Ok(kinds.iter().map(settings).collect())
    }

    pub(super) fn make(
        &self,
        HashQpSettings { table, key, fields }: &HashQpSettings,
    ) -> Result<Arc<QueuePair>> {
        let mut entries = Vec::new();
        for &queue in table {
            match &self.targets[usize::from(queue)] {
                RxTarget::Plain(pair) => return Ok(Arc::clone(pair)),
                RxTarget::Child(queue) => entries.push(Arc::clone(queue)),
            }
        }
        let (size, limit) = (entries.len(), self.capabilities.max_table_size);
        if size > limit {
            let cause =
                format!("RSS needs a table of {size} entries, and the device allows {limit}");
            return Err(
                Error::runtime(cause).with_remedy("use fewer receive queues, or a smaller table")
            );
        }
        let lacking = *fields - self.capabilities.hash_fields;
        if !lacking.is_empty() {
            return Err(Error::runtime(format!("the device cannot hash {lacking:?}"))
                .with_remedy("leave that out of the RSS fields"));
        }
        Ok(QueuePair::hash(&IndirectionTable::new(entries)?, self.port, *key, *fields)?)
    }
}

fn spreads(config: &PortConfig) -> bool {
    config.rx_queues > 1 && config.toeplitz().is_some()
}

fn fixed_table() -> Error {
    Error::config("a ConnectX-3 has a fixed RSS table, and always hashes the addresses of both IP versions alike")
        .with_remedy("leave the table out, and include `ip` in the fields")
}
