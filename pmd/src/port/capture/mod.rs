//! Copies of a live port's packets, which tcpdump cannot see.
//!
//! Workers copy into rings of the capture's own. When those are full the copies are lost and counted, so a
//! slow reader never holds up traffic.
//!
//! ```
//! use pollmode::capture::Selection;
//! use pollmode::{Burst, Config, Plan, PortConfig, Runtime};
//!
//! let mut config = Config::default();
//! config.add_port("net_null0".parse()?, PortConfig::default());
//! let runtime = Runtime::start(Plan::new(config)?)?;
//! let port = &runtime.ports()[0];
//!
//! let mut capture = port.capture(&Selection::default())?;
//! port.rx_queue(0)?.receive(&mut Burst::new(8), &mut runtime.caches());
//! assert_eq!(capture.read().len(), 8);
//! # Ok::<(), pollmode::Error>(())
//! ```

mod copier;
pub(crate) mod record;
mod session;

use std::sync::Arc;
use std::time::Duration;

pub(crate) use session::{CapturePoint, Session};

use crate::flow::{Condition, Filter};
use crate::limits;
use crate::{DropReason, Port};

/// Which packets to copy. The default is all, whole.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Selection {
    /// Those that the port delivers.
    pub received: bool,
    /// Those that it sends.
    pub sent: bool,
    /// Those that it drops in software, in either direction.
    pub dropped: bool,
    /// Of all those, the ones that match this pattern.
    pub pattern: Vec<Condition>,
    /// And this filter.
    pub filter: Option<Filter>,
    /// The most bytes of each.
    pub snaplen: u32,
}

impl Default for Selection {
    fn default() -> Self {
        Self {
            received: true,
            sent: true,
            dropped: true,
            pattern: Vec::new(),
            filter: None,
            snaplen: limits::MAX_CAPTURED,
        }
    }
}

/// Which way a packet was going.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the device to the application.
    Rx,
    /// From the application to the device.
    Tx,
}

/// The copy of one packet.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Captured {
    /// When its burst was copied, since the Unix epoch.
    pub time: Duration,
    /// Which way it was going.
    pub direction: Direction,
    /// On which queue.
    pub queue: u16,
    /// Why it was dropped, if it was.
    pub dropped: Option<DropReason>,
    /// Its whole length.
    pub len: u32,
    /// Its first bytes.
    pub bytes: Vec<u8>,
}

/// A running capture, from [`Port::capture`]. It outlives restarts of its port, and ends when dropped.
pub struct Capture {
    pub(crate) port: Port,
    pub(crate) session: Arc<Session>,
}

impl Capture {
    /// Takes the copies that are waiting, oldest first. This never waits.
    pub fn read(&mut self) -> Vec<Captured> {
        self.session.read()
    }

    /// The copies that there was no room for so far. The packets themselves went on.
    pub fn lost(&self) -> u64 {
        self.session.lost()
    }
}

impl Drop for Capture {
    fn drop(&mut self) {
        self.port.state().end_capture(&self.session);
    }
}

impl std::fmt::Debug for Capture {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Capture").field(&self.port).finish()
    }
}
