//! Finding the ports that rules send to.

use std::collections::BTreeMap;
use std::sync::Arc;

use pollmode_rxq::Redirect;

use crate::base::error::refuse;
use crate::base::lock::lock;
use crate::flow::Rule;
use crate::port::queue::TxSlot;
use crate::port::{Phase, Port};
use crate::{Error, Result};

/// Outputs, by the ids of their ports.
pub(super) type Outputs = BTreeMap<u16, Arc<dyn Redirect>>;

impl Port {
    /// The outputs of `rules`. Call it without this port's lock: two ports may name each other.
    pub(super) fn outputs_of(&self, rules: &[Rule]) -> Result<Outputs> {
        let output = |id| {
            let port = self.sibling(id)?;
            let tx = &mut port.state().tx;
            // A reload gives a port its rules before it gives their target a queue.
            tx.resize_with(tx.len().max(1), TxSlot::new);
            Ok((id, tx[0].target()))
        };
        rules.iter().filter_map(Rule::target).map(output).collect()
    }

    pub(super) fn check_target(&self, rule: &Rule) -> Result<()> {
        match rule.target() {
            Some(id) if self.sibling(id)?.state().plan.config.tx_queues == 0 => refuse(
                format!("the rule sends on port {id}, which has no transmit queue"),
                "give it one",
            ),
            _ => Ok(()),
        }
    }

    fn sibling(&self, id: u16) -> Result<Self> {
        let port = self.siblings.upgrade().and_then(|all| lock(&all).get(usize::from(id)).cloned());
        port.filter(|port| port.state().phase != Phase::Closed).ok_or_else(|| {
            Error::config(format!("the rule sends on port {id}, which is not open"))
                .with_remedy("name one that is")
        })
    }
}
