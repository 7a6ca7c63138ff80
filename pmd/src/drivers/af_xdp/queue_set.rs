//! The queues that one port takes of an interface: its entries in the XSKMAP, and the rules that isolate it.

use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex, Once};

use super::program::{IsolatedPort, MAX_PATTERNS};
use super::redirect::Redirect;
use crate::base::error::OrCannot;
use crate::base::lock::lock;
use crate::driver::{FlowHandle, FlowTable};
use crate::drivers::common::restart_queue::wait_for_frames_in_flight;
use crate::flow::{Masked, Rule};
use crate::{Error, Result, logging};

/// One port's queues in a [`Redirect`].
pub(super) struct QueueSet {
    redirect: Arc<Redirect>,
    queues: Range<u32>,
    is_isolated: bool,
    /// The patterns of its rules. They apply only while the port is isolated, but may be added before that.
    rules: Arc<Mutex<Vec<Arc<[Masked]>>>>,
    pub(super) entries: Arc<MapEntries>,
}

/// A port's sockets in the map.
pub(super) struct MapEntries {
    redirect: Arc<Redirect>,
    queues: Mutex<Vec<u32>>,
    removed: Once,
}

impl MapEntries {
    pub(super) fn insert(&self, queue: u32, socket: BorrowedFd<'_>) -> Result<()> {
        let inserted = self.redirect.map.insert(queue, socket);
        inserted.or_cannot(format!("put queue {queue} in the map of sockets"))?;
        lock(&self.queues).push(queue);
        Ok(())
    }

    /// Gives the queues back to the kernel, and waits for the frames that are on their way to us.
    pub(super) fn remove_all(&self) {
        self.removed.call_once(|| {
            for &queue in lock(&self.queues).iter() {
                // Closing a socket removes it too.
                let _ = self.redirect.map.remove(queue);
            }
            wait_for_frames_in_flight();
        });
    }
}

impl QueueSet {
    pub(super) fn new(redirect: Arc<Redirect>, queues: Range<u32>) -> Self {
        let entries = Arc::new(MapEntries {
            redirect: Arc::clone(&redirect),
            queues: Mutex::default(),
            removed: Once::new(),
        });
        Self { redirect, queues, is_isolated: false, rules: Arc::default(), entries }
    }

    pub(super) fn isolate(&mut self, is_isolated: bool) -> Result<()> {
        if is_isolated != self.is_isolated {
            let port =
                IsolatedPort { queues: self.queues.clone(), rules: lock(&self.rules).clone() };
            self.redirect.change(|isolated| {
                drop(if is_isolated {
                    isolated.insert(self.queues.start, port)
                } else {
                    isolated.remove(&self.queues.start)
                });
            })?;
            self.is_isolated = is_isolated;
        }
        Ok(())
    }

    fn patterns_of(&self, rule: &Rule) -> Result<Arc<[Masked]>> {
        let count = |rules: &[Arc<[Masked]>]| rules.iter().map(|rule| rule.len()).sum::<usize>();
        let isolated = self.redirect.isolated();
        let others = isolated.values().filter(|port| port.queues != self.queues);
        let taken =
            count(&lock(&self.rules)) + others.map(|port| count(&port.rules)).sum::<usize>();
        let mut patterns = rule.alternatives()?;
        if rule.may_drop() {
            // Otherwise the kernel would get every fragment, and reassemble a datagram that the rule drops.
            patterns = patterns.into_iter().map(Masked::with_first_fragments).collect();
        }
        if patterns.iter().any(Masked::is_deep) {
            return Err(Error::config("the XDP program cannot match a tunnel, or so rare a field").with_remedy(
                "let the frames in by their addresses and ports, and jump to a group that matches the rest",
            ));
        }
        if taken + patterns.len() > MAX_PATTERNS {
            return Err(Error::config(format!(
                "the XDP program cannot express the rule: it has room for {MAX_PATTERNS} patterns, {taken} are \
                 taken, and this needs {}",
                patterns.len()
            ))
            .with_remedy("admit the frames by a wider rule that jumps to a group, and put the details there"));
        }
        Ok(patterns.into())
    }
}

impl Drop for QueueSet {
    fn drop(&mut self) {
        // The program may live on for another port, and the queues may be taken again.
        if let Err(error) = self.isolate(false) {
            logging::warn!("the queues stay isolated: {error}");
            self.redirect.isolated().remove(&self.queues.start);
        }
    }
}

/// A rule's patterns in the program. Dropping this removes them.
struct AdmittedRule {
    redirect: Arc<Redirect>,
    first_queue: u32,
    rules: Arc<Mutex<Vec<Arc<[Masked]>>>>,
    patterns: Arc<[Masked]>,
}

impl AdmittedRule {
    fn publish(&self) -> Result<()> {
        if !self.redirect.isolated().contains_key(&self.first_queue) {
            return Ok(());
        }
        self.redirect.change(|isolated| {
            isolated
                .entry(self.first_queue)
                .and_modify(|port| port.rules.clone_from(&lock(&self.rules)));
        })
    }
}

impl Drop for AdmittedRule {
    fn drop(&mut self) {
        lock(&self.rules).retain(|patterns| !Arc::ptr_eq(patterns, &self.patterns));
        if let Err(error) = self.publish() {
            logging::warn!(
                "the frames of a rule that is gone are still taken from the kernel: {error}"
            );
        }
    }
}

impl FlowTable for QueueSet {
    fn level(&self, _: &Rule) -> Result<u32> {
        Err(Error::config("an XDP program cannot choose a queue"))
    }

    fn attach(&mut self, rule: &Rule) -> Result<FlowHandle> {
        self.level(rule).map(|_| Box::new(()) as _)
    }

    fn check_admission(&self, rule: &Rule) -> Result<()> {
        self.patterns_of(rule).map(drop)
    }

    fn admit(&mut self, rule: &Rule) -> Result<FlowHandle> {
        let patterns = self.patterns_of(rule)?;
        lock(&self.rules).push(Arc::clone(&patterns));
        let (redirect, rules) = (Arc::clone(&self.redirect), Arc::clone(&self.rules));
        let admitted = AdmittedRule { redirect, first_queue: self.queues.start, rules, patterns };
        admitted.publish().map(|()| Box::new(admitted) as _)
    }
}
