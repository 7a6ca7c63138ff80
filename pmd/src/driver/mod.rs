//! What a driver implements, and what it is given.
//!
//! A [`Driver`] declares its arguments and opens a [`Device`], which makes [`Receive`] and
//! [`Transmit`] queues each time that its port starts. Whatever the device cannot do (RSS,
//! flow rules, filtering, checksums, segmentation, more queues) the port does in software.
//!
//! A device that reads and writes the pool's own buffers is lent them through [`RxBuffers`] and [`TxBuffers`].
//! A driver for a PCI card also has [`pci`] to identify it, [`vfio`] for its registers, interrupts and DMA memory,
//! and [`barrier`]. Every driver should pass the [conformance suite](crate::testkit::conformance).

mod alarm;
mod args;
mod flow_table;
mod guarded;
mod handover;
mod host;
pub(crate) mod interrupt;
mod lease;
mod member;
pub mod pci;
mod secret;
pub(crate) mod shared;
pub mod vfio;

pub(crate) use alarm::{Alarm, Fault};
pub use args::{Arg, ArgKind, Args};
#[doc(hidden)]
pub use flow_table::{FlowHandle, FlowTable};
pub(crate) use guarded::GuardedDevice;
pub(crate) use handover::{Handover, Predecessor};
pub use host::Host;
pub(crate) use host::WeakMap;
pub(crate) use lease::{Lease, Lender};
pub(crate) use member::MemberPlan;
pub use member::{BondStatus, MemberCounts, MemberState, MemberStatus};
pub use pollmode_mbuf::{Backing, DeviceAccess, Ledger, Region, barrier};
pub use pollmode_rxq::{Receive, RxBuffer, RxBuffers};
pub use pollmode_txq::{Transmit, TxBuffers};
pub(crate) use secret::{read_secret, secret_given_twice};

// The one import from above: programs know the table of drivers by this path.
pub use crate::drivers::Drivers;

use std::path::{Path, PathBuf};

use crate::base::busy_retry::BusyRetry;
use crate::header::MacAddr;
use crate::{Counts, DeviceSpec, MacFilter, Pool, PortConfig, Result};

/// A kind of device.
pub trait Driver: Send + Sync {
    /// The name, as in `net_NAME0`.
    fn name(&self) -> &'static str;

    /// The arguments that it takes. Parsing, help and error messages all come from this.
    fn arguments(&self) -> &'static [Arg];

    /// The vendor and device IDs of the cards that it drives over VFIO.
    fn pci_ids(&self) -> Vec<(u16, u16)> {
        Vec::new()
    }

    /// Whether it drives the device at this full PCI address. [`split`](Self::split) then turns the
    /// address into the driver's own form.
    fn claims_pci(&self, address: &str) -> bool {
        pci::Function(address.to_owned()).ids().is_some_and(|ids| self.pci_ids().contains(&ids))
    }

    /// Turns a specification that stands for several ports into one for each.
    fn split(&self, device: DeviceSpec) -> Vec<DeviceSpec> {
        vec![device]
    }

    /// If the device `own` drives `other` as a part of itself, `own` with the arguments of both.
    #[doc(hidden)]
    fn absorb(&self, _own: &DeviceSpec, _other: &DeviceSpec) -> Option<DeviceSpec> {
        None
    }

    /// Checks the arguments against each other and `port`, and says what the device will need.
    /// This touches no device.
    fn needs(&self, args: &Args, port: &PortConfig) -> Result<Needs>;

    /// The bytes of the rings and buffers that a device maps for these `needs`, besides its pool.
    /// This changes no device.
    fn memory(&self, _args: &Args, _port: &PortConfig, _needs: &Needs) -> usize {
        0
    }

    /// The bytes and the name of each file that a device holds in memory, if the host can spare that. This may read
    /// the files.
    #[doc(hidden)]
    fn preloads(&self, _args: &Args, _needs: &Needs) -> Vec<(usize, String)> {
        Vec::new()
    }

    /// The NUMA node that the device is attached to, if that can be told without opening it.
    fn node(&self, _args: &Args) -> Option<u32> {
        None
    }

    /// Fails if this process could open none of its devices, and says what to change. This touches no device.
    fn check_host(&self) -> Result<()> {
        Ok(())
    }

    /// Whether its devices follow a kernel interface through renames, and claim nothing there while stopped.
    #[doc(hidden)]
    fn follows_interface(&self) -> bool {
        false
    }

    /// The files that `output`, one of its `args`, stands for if they rotate.
    #[doc(hidden)]
    fn series(&self, _args: &Args, _output: &Path) -> Option<Box<dyn FileSeries>> {
        None
    }

    /// Whether a device that has the `old` arguments can [follow](Device::follow) the `new` ones, and so need not
    /// be replaced.
    #[doc(hidden)]
    fn can_follow(&self, _old: &Args, _new: &Args) -> bool {
        false
    }

    /// Whether a device must be closed before one with other arguments can be opened in its place.
    fn is_exclusive(&self) -> bool {
        false
    }

    /// Opens a device. It passes no traffic until it is started, and overwrites nothing until
    /// [`Device::begin_outputs`].
    fn open(&self, args: &Args, host: &mut Host) -> Result<Box<dyn Device>>;
}

/// The rotating files of one output, which a plan keeps apart from all other files.
#[doc(hidden)]
pub trait FileSeries {
    /// The file that its writer locks. It stands for the whole series when outputs are compared.
    fn lock_path(&self) -> PathBuf;

    /// Whether `path` leads to one of its files, or would.
    fn contains(&self, path: &Path) -> bool;
}

/// What a device will make and hold, for a given configuration.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[expect(clippy::struct_excessive_bools, reason = "they are independent")]
pub struct Needs {
    /// The receive queues that it will make. If that is not what the port wants, they all feed the
    /// software RSS parent.
    pub rx_queues: u16,
    /// The transmit queues that it will make. If the port wants more, software shares these among them.
    pub tx_queues: u16,
    /// Whether its queues follow the port's RSS settings, whatever those are.
    pub follows_rss: bool,
    /// How many of its queues a symmetric hash reaches, if not all.
    pub(crate) symmetric_queues: Option<u16>,
    /// Whether it reports the RSS hash, VLAN stripping and checksum results in each mbuf. Software then does
    /// only what is left.
    pub annotates: bool,
    /// Whether the hash is left out of that.
    pub(crate) omits_hash: bool,
    /// Whether the open device may have less than this, and says so in [`Device::capabilities`]. The pool then has
    /// room for what software may have to add, and a symmetric hash is always software's.
    pub negotiates: bool,
    /// Packets of its own pool that it keeps posted. It cannot start without them.
    pub rx_packets: usize,
    /// Packets of any pool that may wait in its transmit rings.
    pub tx_packets: usize,
    /// The length of the frames that it usually delivers, if that can exceed the port's MTU.
    pub(crate) usual_frame: usize,
    /// The length of the longest frame that it can deliver, if that can exceed the usual one.
    pub longest_frame: usize,
    /// The file descriptors that its receive queues may sleep on, beyond one each.
    pub(crate) rx_wake_fds: usize,
    /// Whether nothing outside this process sends to it, or takes packets from it.
    pub(crate) is_internal: bool,
    /// Whether it maps memory whose size its peer decides.
    pub(crate) maps_peer_memory: bool,
    /// Whether it is a ring port that sends to another port, and not to itself.
    pub(crate) is_paired_ring: bool,
    /// The buffers that it can use.
    pub buffers: BufferNeeds,
}

impl Needs {
    /// The needs of a device that makes these queues and holds no buffers.
    pub fn queues(rx_queues: u16, tx_queues: u16) -> Self {
        Self { rx_queues, tx_queues, ..Self::default() }
    }

    /// The needs of a device whose rings hold buffers, up to the depths that `port` sets.
    pub fn posting(port: &PortConfig, rx_queues: u16, tx_queues: u16) -> Self {
        Self {
            rx_packets: usize::from(rx_queues) * port.effective_rx_depth(),
            tx_packets: usize::from(tx_queues) * port.effective_tx_depth(),
            ..Self::queues(rx_queues, tx_queues)
        }
    }
}

/// What an open device turns out to have, such as a virtual function that has asked its physical function.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Capabilities {
    /// The most receive queues that it can make.
    pub max_rx_queues: u16,
    /// The most transmit queues that it can make.
    pub max_tx_queues: u16,
    /// Whether it can follow the port's RSS settings. If not, it is started with one receive queue.
    pub has_rss: bool,
}

impl Capabilities {
    /// No limit on what the driver's [`Needs`] said.
    pub const UNLIMITED: Self = Self::new(u16::MAX, u16::MAX, true);

    /// These limits.
    pub const fn new(max_rx_queues: u16, max_tx_queues: u16, has_rss: bool) -> Self {
        Self { max_rx_queues, max_tx_queues, has_rss }
    }

    /// `needs`, lowered to these limits.
    pub(crate) fn limit(self, needs: &Needs) -> Needs {
        let max_rx_queues =
            if self.has_rss { self.max_rx_queues } else { self.max_rx_queues.min(1) };
        Needs {
            rx_queues: needs.rx_queues.min(max_rx_queues),
            tx_queues: needs.tx_queues.min(self.max_tx_queues),
            follows_rss: needs.follows_rss && self.has_rss && needs.rx_queues <= max_rx_queues,
            ..needs.clone()
        }
    }
}

/// What a device demands of its pool. Ports with equal demands share one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct BufferNeeds {
    /// Who must be able to map the buffers.
    pub backing: Backing,
    /// The exact distance between buffers, which is then their size too.
    pub stride: Option<u32>,
    /// The least headroom.
    pub headroom: u16,
}

/// What a device is started with.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Setup<'a> {
    /// The port's settings.
    pub port: &'a PortConfig,
    /// What the driver said that it needs for them, within the device's [`Capabilities`].
    pub needs: &'a Needs,
    /// The pool to receive into.
    pub pool: &'a Pool,
    /// Whether to wait for a queue that is still busy.
    pub(crate) busy_retry: BusyRetry,
    /// What the queues before a restart have left, and where the new ones leave theirs.
    pub(crate) handover: &'a Handover,
}

/// A started device's queues, as many as its [`Needs`] said.
#[derive(Default)]
#[non_exhaustive]
pub struct Queues {
    /// The receive queues.
    pub rx: Vec<Box<dyn Receive>>,
    /// The transmit queues.
    pub tx: Vec<Box<dyn Transmit>>,
}

impl Queues {
    /// These queues.
    pub fn new(rx: Vec<Box<dyn Receive>>, tx: Vec<Box<dyn Transmit>>) -> Self {
        Self { rx, tx }
    }
}

/// An open device. Its methods run on control threads, one at a time.
///
/// If one of them panics, the port stops and has failed for good. The device is then only stopped and dropped.
pub trait Device: Send {
    /// What the device is like now.
    fn status(&mut self) -> Status;

    /// Which card it drives, in a few words, if its link is a real one.
    fn card(&mut self) -> Option<String> {
        None
    }

    /// What it can do now, once it has tried to get what is `wanted`. If its [`Needs::negotiates`], this is called before each start, and software makes up
    /// for what it lacks. When the answer changes, return [`Health::Restart`] from [`service`](Self::service).
    fn capabilities(&mut self, _wanted: &Needs) -> Result<Capabilities> {
        Ok(Capabilities::UNLIMITED)
    }

    /// Makes the queues. If this fails, it leaves nothing behind.
    fn start(&mut self, setup: Setup<'_>) -> Result<Queues>;

    /// Empties the files that the started device writes, now that every port has started. It is called again
    /// after a restart, and must then leave them alone.
    fn begin_outputs(&mut self) -> Result<()> {
        Ok(())
    }

    /// Takes on its port's arguments, once a change of them can no longer be undone. See [`Driver::can_follow`].
    #[doc(hidden)]
    fn follow(&mut self, _args: &Args) -> Result<()> {
        Ok(())
    }

    /// Fails if packets are missing from the files that it wrote. It is stopped, and its queues counted `sent`.
    #[doc(hidden)]
    fn check_outputs(&mut self, _sent: &Counts) -> Result<()> {
        Ok(())
    }

    /// Releases what `start` made. The queues have been closed and dropped.
    fn stop(&mut self) {}

    /// Whether a peer may still hold the stopped device's buffers. The port calls `service` until it no longer
    /// does, which must take a bounded time, and only then drops the device.
    #[doc(hidden)]
    fn is_disconnecting(&self) -> bool {
        false
    }

    /// Makes the device accept at least what `filter` does, and says who applies it exactly.
    /// If this fails, the filter is as it was.
    fn set_filter(&mut self, _filter: &MacFilter) -> Result<FilterBy> {
        Ok(FilterBy::Software)
    }

    /// Applies the RSS and VLAN stripping of `port` to the started device, without losing a packet. If it
    /// returns [`Health::Restart`] or fails, it must have changed nothing.
    ///
    /// It is called only if the device's [`Needs`] say that it follows RSS or annotates.
    fn adjust(&mut self, _port: &PortConfig) -> Result<Health> {
        Ok(Health::Restart)
    }

    /// Which pause frames its link uses, if it has flow control.
    fn flow_control(&mut self) -> Option<FlowControl> {
        None
    }

    /// Changes that, until the device is dropped. It is called only if the device has flow control.
    fn set_flow_control(&mut self, _wanted: FlowControl) -> Result<()> {
        Err(crate::Error::config("the device's flow control cannot be changed"))
    }

    /// Its flow rules, if it is started and can run any.
    #[doc(hidden)]
    fn flow_table(&mut self) -> Option<&mut dyn FlowTable> {
        None
    }

    /// It is about to be stopped, and replaced by a device with the `next` arguments. Its queues still run.
    #[doc(hidden)]
    fn prepare_to_yield(&mut self, _next: &Args) {}

    /// Its members, if it is a bond.
    #[doc(hidden)]
    fn bond(&mut self) -> Option<BondStatus> {
        None
    }

    /// What the device itself has counted since it was opened. By default, what it missed is unknown.
    fn counters(&mut self) -> DeviceCounters {
        DeviceCounters::new(None)
    }

    /// Does the device's periodic work, several times a second. An error means that it has failed for good.
    fn service(&mut self) -> Result<Health> {
        Ok(Health::Good)
    }
}

/// What a device is like now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    /// Its own address.
    pub mac: MacAddr,
    /// Its MTU, if it has one of its own.
    pub mtu: Option<u16>,
    /// Whether its link is up.
    pub link_up: bool,
    /// The speed of its link in Mbit/s, if that is known.
    pub link_speed: Option<u32>,
    /// The duplex mode of its link, if that is known.
    pub link_duplex: Option<Duplex>,
    /// Whether it has been unplugged or deleted.
    pub removed: bool,
    /// How many of its receive queues, from the first, get traffic, if it knows of a limit.
    pub active_rx_queues: Option<u16>,
    /// The NUMA node that it is attached to.
    pub node: Option<u32>,
    /// Where its packets come from.
    pub input: Input,
    /// The way that it moves packets, if its driver has several.
    pub datapath: Option<&'static str>,
}

impl Status {
    /// A live device whose link is up, full duplex and of unknown speed.
    pub fn up(mac: MacAddr) -> Self {
        Self {
            mac,
            mtu: None,
            link_up: true,
            link_speed: None,
            link_duplex: Some(Duplex::Full),
            removed: false,
            active_rx_queues: None,
            node: None,
            input: Input::Live,
            datapath: None,
        }
    }
}

/// The pause frames of IEEE 802.3x that a link uses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FlowControl {
    /// Whether it stops sending when it receives one.
    pub rx: bool,
    /// Whether it sends one when it runs out of room.
    pub tx: bool,
    /// Whether the two are negotiated with the link's partner.
    pub autoneg: bool,
}

/// Whether a link can send and receive at the same time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Duplex {
    /// It cannot.
    Half,
    /// It can.
    Full,
}

impl Duplex {
    /// `half` or `full`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Half => "half",
            Self::Full => "full",
        }
    }
}

/// Where a device's packets come from. Of several inputs, the greatest describes the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Input {
    /// Not from a file.
    Live,
    /// From files that have been read to their end.
    Ended,
    /// From a file that has more.
    Reading,
    /// From a pipe whose writer has yet to send more.
    Waiting,
    /// From a file that is replayed for ever.
    Endless,
}

/// Who applies a MAC filter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FilterBy {
    /// The device does.
    Device,
    /// The port must.
    Software,
}

/// What a device asks of its port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Health {
    /// Nothing.
    Good,
    /// To be stopped and started, because its queues no longer work.
    Restart,
}

/// What a device itself has counted. No count ever goes down.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceCounters {
    /// Packets that it had no room for; `None` if that cannot be read.
    pub missed: Option<u64>,
    /// Other counts, by name.
    pub extra: Vec<(String, u64)>,
}

impl DeviceCounters {
    /// Counters with no extras.
    pub fn new(missed: Option<u64>) -> Self {
        Self { missed, extra: Vec::new() }
    }

    /// Adds `more`, name by name. What one of them does not know, the sum does not.
    pub(crate) fn add(&mut self, more: Self) {
        self.missed = self.missed.zip(more.missed).map(|(one, other)| one + other);
        for (name, count) in more.extra {
            match self.extra.iter_mut().find(|(known, _)| *known == name) {
                Some((_, sum)) => *sum += count,
                None => self.extra.push((name, count)),
            }
        }
    }
}
