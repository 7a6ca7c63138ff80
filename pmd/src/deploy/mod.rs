//! A forwarder that a TOML file describes, as `pollmode run` loads it. `docs/config.md` has the keys.
//!
//! A [`Loader`] checks a file into a [`Deployment`], and a [`Service`] runs that. A program can add modes
//! of its own, with their settings under `[app]`:
//!
//! ```
//! use pollmode::deploy::{Loader, Role, Route, Service};
//! use pollmode::{Burst, Context};
//!
//! #[derive(serde::Deserialize)]
//! struct App {
//!     snaplen: usize,
//! }
//!
//! # let folder = tempfile::tempdir()?;
//! # let path = folder.path().join("slicer.toml");
//! std::fs::write(&path, r#"
//!     ports.wan = { driver = "null", size = 1500 }
//!     ports.lan = { driver = "null" }
//!     forward = [{ from = "wan", to = "lan", mode = "slice" }]
//!     app.snaplen = 100
//! "#)?;
//!
//! let mut loader = Loader::default();
//! loader.add_mode("slice", Role::Forwards, |&App { snaplen }, _: &Route| {
//!     Box::new(move |burst: &mut Burst, _: &mut Context| {
//!         burst.iter_mut().for_each(|packet| packet.truncate(snaplen));
//!     })
//! });
//! let service = Service::start(loader.load(&path)?)?;
//! while service.snapshot().ports[1].tx.packets == 0 {
//!     service.tend()?;
//! }
//! service.stop()?;
//! let sent = &service.snapshot().ports[1].tx;
//! assert_eq!(sent.bytes, 100 * sent.packets);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! | Feature | Adds |
//! | --- | --- |
//! | `reload` | `Service::reload` |
//! | `metrics` | The endpoint that a file's `[metrics]` asks for |
//! | `control` | The socket that `pollmode stats`, `top`, `capture` and `reload` use, and its client |

#[cfg(feature = "control")]
pub mod control;
#[cfg(any(feature = "control", feature = "metrics"))]
mod door;
mod file;
mod loader;
#[cfg(feature = "metrics")]
mod metrics;
mod service;
pub mod snapshot;
mod summary;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use loader::Maker;
pub use loader::{Loader, Role, Route};
pub use service::Service;

use crate::flow::Rule;
use crate::header::MacAddr;
use crate::{Plan, QueueId};

/// A file that has been checked, with all that follows from it. Making one touches no device.
///
/// It displays as `pollmode check` prints it.
pub struct Deployment {
    path: PathBuf,
    loader: Loader,
    /// Its ports are in the file's order.
    plan: Plan,
    ports: Vec<PortEntry>,
    forwards: Vec<ForwardEntry>,
    /// For each stream of each worker, its place in `forwards`.
    owners: Vec<Vec<usize>>,
    app: toml::Table,
    needs_device_rules: bool,
    exits_on_eof: bool,
    metrics: Option<SocketAddr>,
}

/// What a file says about a port that a plan does not.
struct PortEntry {
    name: String,
    rules: Vec<Rule>,
    rule_names: Vec<String>,
    peer: Option<MacAddr>,
}

struct ForwardEntry {
    name: String,
    mode: String,
    make: Maker,
}

impl Deployment {
    /// The file, as an absolute path.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Its ports, in the file's order, and its workers. A [`Service`] adds the rules and the modes.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// A queue as the file would name it.
    fn queue_name(&self, queue: QueueId) -> String {
        format!("{}:{}", self.ports[queue.port].name, queue.queue)
    }
}

impl std::fmt::Debug for Deployment {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Deployment").field("path", &self.path).finish_non_exhaustive()
    }
}

/// `text` with its control characters spelt out, so that a terminal or a log shows it and does not obey it.
pub fn printable(text: &str) -> String {
    let is_obeyed =
        |c: char| c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.chars()
        .map(|c| if is_obeyed(c) { c.escape_default().to_string() } else { c.to_string() })
        .collect()
}
