//! What a service runs: a plan, with the names that its statistics use.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use crate::channel::ChannelCounters;
use crate::flow::Rule;
use crate::header::MacAddr;
use crate::plan::Share;
use crate::{Plan, PortId, QueueId, Stream};

/// What an [`App`](crate::App) or a deployment's file is checked into.
pub(crate) struct Outline {
    /// Its ports are in the order of `ports`.
    pub(crate) plan: Plan,
    pub(crate) ports: Vec<PortEntry>,
    pub(crate) forwards: Vec<ForwardEntry>,
    /// For each stream of each worker, its index in `forwards`.
    pub(crate) owners: Vec<Vec<usize>>,
    pub(crate) channels: Vec<Arc<ChannelCounters>>,
    pub(crate) exits_on_eof: bool,
    pub(crate) eof_linger: Option<Duration>,
    pub(crate) metrics: Option<SocketAddr>,
    /// The deployment's file, as an absolute path. Empty for an app.
    pub(crate) path: PathBuf,
}

/// The settings of a port that are not in the plan.
#[derive(Default)]
pub(crate) struct PortEntry {
    pub(crate) name: String,
    pub(crate) rules: Vec<Rule>,
    pub(crate) rule_names: Vec<String>,
    pub(crate) peer: Option<MacAddr>,
    /// Whether it is one of an app's [rings](crate::App::ring).
    pub(crate) is_ring: bool,
}

impl PortEntry {
    /// Its rules for a runtime whose `ports`, in the file's order, may have other ids than their positions.
    pub(crate) fn rules_among(&self, ports: &[crate::Port]) -> Vec<Rule> {
        let mut rules = self.rules.clone();
        for action in rules.iter_mut().flat_map(|rule| &mut rule.actions) {
            if let crate::flow::Action::Port(target) = action {
                *target = ports[usize::from(*target)].id() as u16;
            }
        }
        rules
    }
}

/// A file's `[[forward]]`, or an app's stage.
#[derive(Default)]
pub(crate) struct ForwardEntry {
    pub(crate) name: String,
    pub(crate) mode: String,
    pub(crate) filter: Option<String>,
    /// A stage has none.
    pub(crate) directions: Vec<Direction>,
}

/// Where a forward sends in one direction.
pub(crate) struct Direction {
    pub(crate) outputs: Vec<PortId>,
    /// One for each output, if they share connections.
    pub(crate) shares: Vec<Share>,
}

impl Outline {
    /// The streams of `worker`, each with the forward that it counts under.
    pub(crate) fn streams(&self, worker: usize) -> impl Iterator<Item = (&Stream, &ForwardEntry)> {
        let forwards = self.owners[worker].iter().map(|&owner| &self.forwards[owner]);
        self.plan.config().workers[worker].streams.iter().zip(forwards)
    }

    /// A queue as a file would name it.
    pub(crate) fn queue_name(&self, queue: QueueId) -> String {
        format!("{}:{}", self.ports[queue.port].name, queue.queue)
    }
}
