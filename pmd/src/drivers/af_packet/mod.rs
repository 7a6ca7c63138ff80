//! `net_af_packet`: any Ethernet interface of the kernel's, through packet sockets with mapped rings.

use crate::driver::{Arg, ArgKind, Args, Device, Driver, Host, Needs};
use crate::drivers::common::interface;
use crate::drivers::common::packet::{Fanout, InterfaceFilter, Link, Options, RingSize};
use crate::limits::MAX_FRAME;
use crate::{PortConfig, Result};

const IFACE: Arg = Arg::new("iface", ArgKind::Text("NAME"), "the interface").required();
const QPAIRS: Arg =
    Arg::new("qpairs", ArgKind::Number(1, 256), "the most sockets to open in each direction")
        .or("1")
        .counting_queues();
const BLOCK_SIZE: Arg = Arg::new(
    "blocksz",
    ArgKind::Number(1, 1 << 26),
    "bytes in a ring's block; by default, whole pages for a slot",
);
const FRAME_SIZE: Arg = Arg::new(
    "framesz",
    ArgKind::Number(1, 1 << 20),
    "bytes in a ring's slot; by default 2048, or what the MTU needs",
);
const FRAME_COUNT: Arg = Arg::new(
    "framecnt",
    ArgKind::Number(1, 1 << 20),
    "slots in a ring; by default, the queue's depth",
);
const QDISC_BYPASS: Arg =
    Arg::new("qdisc_bypass", ArgKind::Switch, "send straight to the interface's driver").or("1");
const FANOUT_MODE: Arg = Arg::new(
    "fanout_mode",
    ArgKind::Choice(&Fanout::NAMES),
    "how the kernel spreads over the sockets",
)
.or("hash");

pub(super) struct AfPacket;

impl Driver for AfPacket {
    fn name(&self) -> &'static str {
        "af_packet"
    }

    fn arguments(&self) -> &'static [Arg] {
        &[IFACE, QPAIRS, BLOCK_SIZE, FRAME_SIZE, FRAME_COUNT, QDISC_BYPASS, FANOUT_MODE]
    }

    fn needs(&self, args: &Args, port: &PortConfig) -> Result<Needs> {
        options(args).ring.check(port.mtu)?;
        let sockets = args.number(&QPAIRS).unwrap_or(1) as u16;
        let queues = Needs::queues(port.rx_queues.min(sockets), port.tx_queues.min(sockets));
        Ok(Needs { longest_frame: MAX_FRAME, ..queues })
    }

    fn memory(&self, args: &Args, port: &PortConfig, needs: &Needs) -> usize {
        let sockets = [needs.rx_queues, needs.tx_queues];
        options(args).ring.memory(args.text(&IFACE).unwrap_or_default(), port, sockets)
    }

    fn node(&self, args: &Args) -> Option<u32> {
        interface::node(args.text(&IFACE)?)
    }

    fn check_host(&self) -> Result<()> {
        InterfaceFilter::new().map(drop)
    }

    fn open(&self, args: &Args, _: &mut Host) -> Result<Box<dyn Device>> {
        Ok(Box::new(Link::open(args.text(&IFACE).unwrap_or_default(), options(args))?))
    }

    fn follows_interface(&self) -> bool {
        true
    }
}

fn options(args: &Args) -> Options {
    Options {
        ring: RingSize {
            block_size: args.number(&BLOCK_SIZE),
            slot_size: args.number(&FRAME_SIZE),
            slots: args.number(&FRAME_COUNT),
        },
        bypass_qdisc: Some(args.is_on(&QDISC_BYPASS)),
        fanout: args.text(&FANOUT_MODE).and_then(Fanout::named).unwrap_or_default(),
        see_outgoing: false,
    }
}
