//! `net_virtio_user`: the front end of a virtio network device, for Open vSwitch or any other vhost-user back end.
//!
//! The port has a pool of its own, which the back end maps, so nothing is copied at this end.

mod device;
pub(super) mod handshake;

use crate::driver::{Arg, ArgKind, Args, Backing, Device, Driver, Host, Needs};
use crate::drivers::common::unix::Address;
use crate::drivers::common::vhost_user::MOST_PAIRS;
use crate::drivers::common::virtio::{Features, LARGEST_RING, QueueSizes};
use crate::drivers::tap;
use crate::header::MacAddr;
use crate::{Error, PortConfig, Result};

const USUAL_SIZE: u16 = 256;

const PATH: Arg =
    Arg::new("path", ArgKind::Text("PATH"), "the socket's file, or /dev/vhost-net for a TAP")
        .required();
const QUEUES: Arg = Arg::new(
    "queues",
    ArgKind::Number(1, MOST_PAIRS as u32),
    "the most queue pairs to use; by default one for each queue",
)
.counting_queues();
const QUEUE_SIZE: Arg = Arg::new(
    "queue_size",
    ArgKind::Number(2, LARGEST_RING as u32),
    "descriptors in each ring, a power of two; by default 256, or the queue's depth",
);
const SERVER: Arg = Arg::flag("server", "listen for a back end that calls");
const MAC: Arg = Arg::new("mac", ArgKind::Text("MAC"), "the port's address");
const MERGEABLE: Arg =
    Arg::new("mrg_rxbuf", ArgKind::Switch, "let a received frame take several buffers").or("1");
const IN_ORDER: Arg =
    Arg::new("in_order", ArgKind::Switch, "ask for buffers to be used in order").or("1");
const PACKED: Arg = Arg::flag("packed_vq", "ask for packed rings");

const IFACE: Arg = Arg::new(
    "iface",
    ArgKind::Text("NAME"),
    "with `path=/dev/vhost-net`, the TAP; by default, the first free tapN",
);

/// The kernel's back end only leads to a TAP, so the port opens one itself.
const KERNEL: &str = "/dev/vhost-net";

const ARGUMENTS: &[Arg] = &[
    PATH,
    QUEUES,
    QUEUE_SIZE,
    SERVER,
    MAC,
    MERGEABLE,
    IN_ORDER,
    PACKED,
    IFACE,
    Arg::new("cq", ArgKind::Ignored, ""),
    Arg::new("vectorized", ArgKind::Ignored, ""),
    Arg::new("speed", ArgKind::Ignored, ""),
];

pub(super) struct VirtioUser;

impl Driver for VirtioUser {
    fn name(&self) -> &'static str {
        "virtio_user"
    }

    fn arguments(&self) -> &'static [Arg] {
        ARGUMENTS
    }

    fn needs(&self, args: &Args, port: &PortConfig) -> Result<Needs> {
        let options = Options::new(args)?;
        if is_for_kernel(args) {
            return tap::needs(args.text(&IFACE), port);
        }
        let mut needs = options.sizes(port).needs(port, options.features);
        needs.buffers.backing = Backing::Shared;
        Ok(needs)
    }

    fn memory(&self, args: &Args, port: &PortConfig, _: &Needs) -> usize {
        Options::new(args)
            .ok()
            .filter(|_| !is_for_kernel(args))
            .map_or(0, |options| options.sizes(port).memory())
    }

    fn is_exclusive(&self) -> bool {
        true
    }

    fn open(&self, args: &Args, host: &mut Host) -> Result<Box<dyn Device>> {
        if is_for_kernel(args) {
            return tap::open_behind(
                args.text(&IFACE),
                args.mac(&MAC)?.unwrap_or(host.spare_mac()),
            );
        }
        Ok(Box::new(device::open(Options::new(args)?, host)?))
    }
}

fn is_for_kernel(args: &Args) -> bool {
    args.text(&PATH) == Some(KERNEL)
}

struct Options {
    address: Address,
    is_server: bool,
    mac: Option<MacAddr>,
    most_pairs: u16,
    size: Option<u16>,
    /// What to take, if it is offered.
    features: Features,
}

impl Options {
    fn new(args: &Args) -> Result<Self> {
        let path = args.text(&PATH).unwrap_or_default();
        let size = args.number(&QUEUE_SIZE).map(|size| size as u16);
        if path.starts_with("/dev/vhost-") && !is_for_kernel(args) {
            return Err(Error::config(format!("`{path}` is not supported"))
                .with_remedy(format!("name a back end's socket, or {KERNEL}")));
        } else if args.text(&IFACE).is_some() && !is_for_kernel(args) {
            return Err(Error::config("`iface` names a TAP, and a back end on a socket has none")
                .with_remedy(format!("leave it out, or give `path={KERNEL}`")));
        } else if let Some(size) = size.filter(|size| !size.is_power_of_two()) {
            let wrong = Error::config(format!("`queue_size={size}` is not a power of two"));
            return Err(wrong.with_remedy(format!("try {}", size.next_power_of_two())));
        }
        let mut features = Features::RINGS | Features::PROTOCOL_FEATURES | Features::MQ;
        features.set(Features::MRG_RXBUF, args.is_on(&MERGEABLE));
        features.set(Features::IN_ORDER, args.is_on(&IN_ORDER));
        features.set(Features::RING_PACKED, args.is_on(&PACKED));
        Ok(Self {
            address: Address::new(path, false)?,
            is_server: args.is_on(&SERVER),
            mac: args.mac(&MAC)?,
            most_pairs: args.number(&QUEUES).map_or(MOST_PAIRS, |pairs| pairs as u16),
            size,
            features,
        })
    }

    fn sizes(&self, port: &PortConfig) -> QueueSizes {
        let QueueSizes { pairs, size } = QueueSizes::of(port, USUAL_SIZE);
        QueueSizes { pairs: pairs.min(self.most_pairs), size: self.size.unwrap_or(size) }
    }
}
