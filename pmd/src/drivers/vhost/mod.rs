//! `net_vhost`: the back end of a virtio network device, for QEMU or any other vhost-user front end.
//!
//! The front end describes its memory and rings (`session`). Frames are copied out of them (`reader`) and
//! into them (`writer`), along chains that were checked first (`queue`).

mod device;
#[cfg(test)]
mod fuzz;
mod queue;
mod reader;
mod session;
mod writer;

use crate::driver::{Arg, ArgKind, Args, Device, Driver, Host, Needs};
use crate::drivers::common::unix::{Access, Address};
use crate::drivers::common::vhost_user::MOST_PAIRS;
use crate::drivers::common::virtio::Features;
use crate::limits::MAX_FRAME;
use crate::{Error, PortConfig, Result};

const IFACE: Arg = Arg::new("iface", ArgKind::Text("PATH"), "the socket's file").required();
const QUEUES: Arg = Arg::new(
    "queues",
    ArgKind::Number(1, MOST_PAIRS as u32),
    "the queue pairs to offer; by default the most",
)
.counting_queues();
const CLIENT: Arg = Arg::flag("client", "call a front end that listens");
const TSO: Arg = Arg::flag("tso", "let the front end leave TCP segmentation to us");
const REQUIRE_SEALED: Arg =
    Arg::flag("require_sealed", "refuse a front end's memory if it could shrink");
const IOMMU: Arg = Arg::new("iommu-support", ArgKind::Switch, "must be off");
const POSTCOPY: Arg = Arg::new("postcopy-support", ArgKind::Switch, "must be off");

const ARGUMENTS: &[Arg] = &[
    IFACE,
    QUEUES,
    CLIENT,
    Access::OWNER,
    Access::GROUP,
    Access::MODE,
    TSO,
    REQUIRE_SEALED,
    IOMMU,
    POSTCOPY,
    Arg::new("linear-buffer", ArgKind::Ignored, ""),
    Arg::new("ext-buffer", ArgKind::Ignored, ""),
    Arg::new("legacy-ol-flags", ArgKind::Ignored, ""),
];

pub(super) struct Vhost;

impl Driver for Vhost {
    fn name(&self) -> &'static str {
        "vhost"
    }

    fn arguments(&self) -> &'static [Arg] {
        ARGUMENTS
    }

    fn needs(&self, args: &Args, port: &PortConfig) -> Result<Needs> {
        Options::new(args)?;
        let [rx, tx] = [port.rx_queues, port.tx_queues].map(|queues| queues.min(MOST_PAIRS));
        Ok(Needs {
            longest_frame: MAX_FRAME,
            rx_wake_fds: MOST_PAIRS.into(),
            maps_peer_memory: true,
            ..Needs::queues(rx, tx)
        })
    }

    fn is_exclusive(&self) -> bool {
        true
    }

    fn open(&self, args: &Args, host: &mut Host) -> Result<Box<dyn Device>> {
        Ok(Box::new(device::open(Options::new(args)?, host)?))
    }
}

struct Options {
    address: Address,
    is_server: bool,
    access: Access,
    pairs: u16,
    /// What is offered.
    features: Features,
    require_sealed: bool,
}

impl Options {
    fn new(args: &Args) -> Result<Self> {
        let lacking = [
            (IOMMU, "take `iommu_platform=on` off the guest's device"),
            (POSTCOPY, "a guest on this port cannot migrate"),
        ];
        if let Some((arg, why)) = lacking.iter().find(|(arg, _)| args.is_on(arg)) {
            return Err(Error::config(format!("`{}` is not supported", arg.name))
                .with_remedy(format!("turn it off; {why}")));
        }
        let access = Access::new(args)?;
        if args.is_on(&CLIENT) && access != Access::default() {
            return Err(Error::config("a client makes no socket's file")
                .with_remedy("leave out `owner`, `group` and `mode`, or `client`"));
        }
        let mut features = Features::RINGS
            | Features::ANY_LAYOUT
            | Features::PROTOCOL_FEATURES
            // The front end serves the control queue, but Linux takes several queues only if it is offered.
            | Features::CTRL_VQ
            | Features::MQ
            | Features::CSUM;
        features
            .set(Features::HOST_TSO4 | Features::HOST_TSO6 | Features::HOST_ECN, args.is_on(&TSO));
        Ok(Self {
            address: Address::new(args.text(&IFACE).unwrap_or_default(), false)?,
            access,
            is_server: !args.is_on(&CLIENT),
            pairs: args.number(&QUEUES).map_or(MOST_PAIRS, |pairs| pairs as u16),
            features,
            require_sealed: args.is_on(&REQUIRE_SEALED),
        })
    }
}
