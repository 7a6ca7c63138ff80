//! An eventfd that is shared with a peer.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rustix::event::{EventfdFlags, eventfd};
use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl, fstatfs};

use super::plug::Fault;
use crate::error::Attempt;
use crate::{Error, Result, Sleeper};

const ANON_INODE_MAGIC: u32 = 0x0904_1934;

#[derive(Clone)]
pub(crate) struct Interrupt(Arc<OwnedFd>);

impl Interrupt {
    pub(crate) fn new() -> Result<Self> {
        let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        Ok(Self(Arc::new(event.or_cannot("make an interrupt")?)))
    }

    /// A file or a pipe in its place could block the poll loop, or raise a signal.
    pub(crate) fn of_peer(event: OwnedFd) -> Result<Self> {
        if !fstatfs(&event).is_ok_and(|system| u32::try_from(system.f_type) == Ok(ANON_INODE_MAGIC))
        {
            return Err(Error::runtime("an interrupt is not an eventfd"));
        }
        fcntl_setfl(&event, OFlags::NONBLOCK).or_cannot("set up an interrupt")?;
        Ok(Self(Arc::new(event)))
    }

    /// Wakes the peer. If this fails, it has wake-ups enough.
    #[cold]
    pub(crate) fn raise(&self) {
        let _ = rustix::io::write(self, &1_u64.to_ne_bytes());
    }

    /// Has `sleeper` wake at the next interrupt. Look for work after this.
    pub(crate) fn arm(&self, sleeper: &mut Sleeper) {
        self.clear();
        sleeper.watch(self.as_fd());
    }

    fn clear(&self) {
        let _ = rustix::io::read(self, &mut [0; 8]);
    }

    /// The peer shares the descriptor's flags too. If it has made it block, this frees whoever is stuck.
    pub(crate) fn check(&self) -> Result<(), Fault> {
        if fcntl_getfl(self).is_ok_and(|flags| flags.contains(OFlags::NONBLOCK)) {
            return Ok(());
        }
        let _ = fcntl_setfl(self, OFlags::NONBLOCK);
        self.clear();
        self.raise();
        Err("an interrupt was made to block")
    }
}

impl AsFd for Interrupt {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
