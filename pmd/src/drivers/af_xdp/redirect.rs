//! How an interface's frames reach our sockets: a map of them, and a program that looks in it.
//!
//! An interface has room for one program, so the ports that take different queues of it share one.

use std::collections::BTreeMap;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError};

use rustix::io::Errno;
use rustix::thread::{MembarrierCommand, membarrier};

use super::bpf::{Link, Mode, Program, SocketMap};
use super::program::{self, Isolation, MOST_PATTERNS};
use super::socket::while_busy;
use super::{Options, QUEUE_LIMIT, advice};
use crate::driver::{Attachment, FlowTable};
use crate::error::Attempt;
use crate::flow::{Masked, Rule};
use crate::transport::interface::{Interface, Snapshot};
use crate::transport::netlink::Details;
use crate::{Error, Result};

pub(super) fn check_host() -> Result<()> {
    let map = SocketMap::new(1).map_err(advice::no_program)?;
    Program::load(&program::assemble(&map, &[]), false).map(drop).map_err(advice::no_program)
}

pub(super) struct Redirect {
    map: SocketMap,
    /// There is none if the map and its program are somebody else's.
    link: Option<Link>,
    pub(super) mode: Mode,
    takes_fragments: bool,
    /// The isolated ports, by their first queue.
    isolated: Mutex<BTreeMap<u32, Wants>>,
}

#[derive(Clone)]
struct Wants {
    queues: Range<u32>,
    rules: Vec<Arc<[Masked]>>,
}

impl Redirect {
    pub(super) fn new(
        interface: &Interface,
        seen: &Snapshot,
        options: &Options,
        takes_fragments: bool,
    ) -> Result<Self> {
        let present = || Details::of(interface.name()).ok()?.xdp_program();
        let make =
            |map, link, mode| Self { map, link, mode, takes_fragments, isolated: Mutex::default() };
        if let Some(path) = &options.pinned_map {
            let map = SocketMap::pinned(path)
                .map_err(|error| advice::no_pinned_map(path, Some(error)))?;
            let (_, is_generic) = present().ok_or_else(|| advice::no_pinned_program(interface))?;
            let mode = if is_generic { Mode::Generic } else { Mode::Native };
            return Ok(make(map.ok_or_else(|| advice::no_pinned_map(path, None))?, None, mode));
        }
        let map = SocketMap::new(QUEUE_LIMIT).map_err(advice::no_program)?;
        let program = Program::load(&program::assemble(&map, &[]), takes_fragments)
            .map_err(advice::no_program)?;
        let attach = |mode| match while_busy(|| program.attach(seen.index.cast_unsigned(), mode)) {
            Ok(link) => Ok(Ok((link, mode))),
            Err(Errno::BUSY | Errno::EXIST) => Err(advice::foreign_program(interface, present())),
            Err(Errno::PERM) => Err(advice::no_program(Errno::PERM)),
            Err(error) => Ok(Err(error)),
        };
        let attached = match options.mode.unwrap_or(Mode::Native) {
            Mode::Generic => attach(Mode::Generic)?,
            Mode::Native => match attach(Mode::Native)?
                .map_err(|error| advice::not_native(interface, seen, error))
            {
                Ok(native) => Ok(native),
                Err(reason) if options.mode.is_some() => return Err(reason),
                Err(reason) => {
                    log::warn!("falling back to generic XDP, which is slower: {reason}");
                    attach(Mode::Generic)?
                }
            },
        };
        let (link, mode) =
            attached.or_cannot(format!("attach an XDP program to `{}`", interface.name()))?;
        Ok(make(map, Some(link), mode))
    }

    fn isolated(&self) -> MutexGuard<'_, BTreeMap<u32, Wants>> {
        self.isolated.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs the program for what `change` makes of the isolated ports. If that fails, they are as they were.
    fn change(&self, change: impl FnOnce(&mut BTreeMap<u32, Wants>)) -> Result<()> {
        let link = self.link.as_ref().ok_or_else(|| {
            Error::config("a pinned map's program is not ours, so it cannot isolate the port")
                .with_remedy("have that program choose the frames, or do without `use_pinned_map`")
        })?;
        let mut isolated = self.isolated();
        let mut changed = isolated.clone();
        change(&mut changed);
        let isolations: Vec<_> = (changed.values())
            .map(|Wants { queues, rules }| Isolation {
                queues: queues.clone(),
                patterns: rules.iter().flat_map(|rule| rule.iter()).collect(),
            })
            .collect();
        Program::load(&program::assemble(&self.map, &isolations), self.takes_fragments)
            .and_then(|program| link.replace(&program))
            // The interface is gone, and the program with it.
            .or_else(|error| if error == rustix::io::Errno::NOLINK { Ok(()) } else { Err(error) })
            .or_cannot("load the program that isolates the port")
            .map_err(|error| {
                error.with_remedy("that needs Linux 5.18; if this is one, use fewer rules")
            })?;
        *isolated = changed;
        Ok(())
    }
}

/// One port's queues in a [`Redirect`].
pub(super) struct Claim {
    redirect: Arc<Redirect>,
    queues: Range<u32>,
    is_isolated: bool,
    /// What its rules ask for. That counts only while it is isolated, but may come first.
    rules: Arc<Mutex<Vec<Arc<[Masked]>>>>,
    pub(super) entries: Arc<Entries>,
}

/// A port's sockets in the map.
pub(super) struct Entries {
    redirect: Arc<Redirect>,
    queues: Mutex<Vec<u32>>,
    withdrawn: Once,
}

impl Entries {
    pub(super) fn insert(&self, queue: u32, socket: BorrowedFd<'_>) -> Result<()> {
        self.redirect
            .map
            .insert(queue, socket)
            .or_cannot(format!("put queue {queue} in the map of sockets"))?;
        lock(&self.queues).push(queue);
        Ok(())
    }

    /// Gives the queues back to the kernel, and waits for the frames that are on their way to us.
    pub(super) fn withdraw(&self) {
        self.withdrawn.call_once(|| {
            for &queue in lock(&self.queues).iter() {
                // Closing a socket removes it too.
                let _ = self.redirect.map.remove(queue);
            }
            // This waits for every running XDP program. A kernel with `nohz_full` refuses it.
            if membarrier(MembarrierCommand::Global).is_err() {
                std::thread::sleep(std::time::Duration::from_millis(10));
            }
        });
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Claim {
    pub(super) fn new(redirect: Arc<Redirect>, queues: Range<u32>) -> Self {
        let entries = Entries {
            redirect: Arc::clone(&redirect),
            queues: Mutex::default(),
            withdrawn: Once::new(),
        };
        Self {
            redirect,
            queues,
            is_isolated: false,
            rules: Arc::default(),
            entries: Arc::new(entries),
        }
    }

    pub(super) fn isolate(&mut self, is_isolated: bool) -> Result<()> {
        if is_isolated != self.is_isolated {
            let wants = Wants { queues: self.queues.clone(), rules: lock(&self.rules).clone() };
            self.redirect.change(|isolated| {
                drop(if is_isolated {
                    isolated.insert(self.queues.start, wants)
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
        let others = isolated.values().filter(|wants| wants.queues != self.queues);
        let taken =
            count(&lock(&self.rules)) + others.map(|wants| count(&wants.rules)).sum::<usize>();
        let patterns = rule.alternatives()?;
        if taken + patterns.len() > MOST_PATTERNS {
            return Err(Error::config(format!(
                "the XDP program cannot express the rule: it has room for {MOST_PATTERNS} patterns, {taken} are \
                 taken, and this needs {}",
                patterns.len()
            ))
            .with_remedy("admit the frames by a wider rule that jumps to a group, and put the details there"));
        }
        Ok(patterns.into())
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        // The program may live on for another port, and the queues may be taken again.
        if let Err(error) = self.isolate(false) {
            log::warn!("the queues stay isolated: {error}");
            self.redirect.isolated().remove(&self.queues.start);
        }
    }
}

/// A rule's place in the program.
struct Admitted {
    redirect: Arc<Redirect>,
    first_queue: u32,
    rules: Arc<Mutex<Vec<Arc<[Masked]>>>>,
    patterns: Arc<[Masked]>,
}

impl Admitted {
    fn publish(&self) -> Result<()> {
        if !self.redirect.isolated().contains_key(&self.first_queue) {
            return Ok(());
        }
        self.redirect.change(|isolated| {
            isolated
                .entry(self.first_queue)
                .and_modify(|wants| wants.rules.clone_from(&lock(&self.rules)));
        })
    }
}

impl Drop for Admitted {
    fn drop(&mut self) {
        lock(&self.rules).retain(|patterns| !Arc::ptr_eq(patterns, &self.patterns));
        if let Err(error) = self.publish() {
            log::warn!(
                "the frames of a rule that is gone are still taken from the kernel: {error}"
            );
        }
    }
}

impl FlowTable for Claim {
    fn level(&self, _: &Rule) -> Result<u32> {
        Err(Error::config("an XDP program cannot choose a queue"))
    }

    fn attach(&mut self, rule: &Rule) -> Result<Attachment> {
        self.level(rule).map(|_| Box::new(()) as _)
    }

    fn check_admission(&self, rule: &Rule) -> Result<()> {
        self.patterns_of(rule).map(drop)
    }

    fn admit(&mut self, rule: &Rule) -> Result<Attachment> {
        let patterns = self.patterns_of(rule)?;
        lock(&self.rules).push(Arc::clone(&patterns));
        let (redirect, rules) = (Arc::clone(&self.redirect), Arc::clone(&self.rules));
        let admitted = Admitted { redirect, first_queue: self.queues.start, rules, patterns };
        admitted.publish().map(|()| Box::new(admitted) as _)
    }
}
