//! `net_tap`: a way into the kernel's network stack, through an interface that the port makes.

mod device;
mod netns;
mod rx;
mod tun;
mod tx;

use crate::driver::{Arg, ArgKind, Args, Device, Driver, Host, Needs};
use crate::drivers::common::netlink::LONGEST_NAME;
use crate::header::MacAddr;
use crate::limits::MAX_FRAME;
use crate::{Error, PortConfig, Result};
use device::TapDevice;

/// As many as the kernel allows.
const MAX_QUEUES: u16 = 256;

const IFACE: Arg =
    Arg::new("iface", ArgKind::Text("NAME"), "the interface; by default, the first free dtapN");
const MAC: Arg = Arg::new(
    "mac",
    ArgKind::Text("MAC|fixed"),
    "the interface's address; by default, a random one",
);
const PERSIST: Arg = Arg::flag("persist", "leave the interface behind");
const REMOTE: Arg = Arg::new(
    "remote",
    ArgKind::Refused("open that interface itself, with `net_af_xdp` or `net_af_packet`"),
    "",
);

pub(super) struct Tap;

impl Driver for Tap {
    fn name(&self) -> &'static str {
        "tap"
    }

    fn arguments(&self) -> &'static [Arg] {
        &[IFACE, MAC, PERSIST, REMOTE]
    }

    fn needs(&self, args: &Args, port: &PortConfig) -> Result<Needs> {
        mac(args, 0)?;
        needs(args.text(&IFACE), port)
    }

    fn check_host(&self) -> Result<()> {
        tun::check_host()
    }

    fn is_exclusive(&self) -> bool {
        true
    }

    fn open(&self, args: &Args, host: &mut Host) -> Result<Box<dyn Device>> {
        let mac = mac(args, host.port as u8)?;
        Ok(Box::new(TapDevice::open(args.text(&IFACE), "dtap%d", mac, args.is_on(&PERSIST))?))
    }
}

pub(super) fn needs(name: Option<&str>, port: &PortConfig) -> Result<Needs> {
    // A longer name than a new interface can have may be an alternative name of one that exists.
    name.map(|name| check_name(name, LONGEST_NAME)).transpose()?;
    let queues = Needs::queues(port.rx_queues.min(MAX_QUEUES), port.tx_queues.min(MAX_QUEUES));
    Ok(Needs { longest_frame: MAX_FRAME, ..queues })
}

/// A port that is the far end of a TAP, as a guest is, and so has an address of its own.
pub(super) fn open_behind(name: Option<&str>, own: MacAddr) -> Result<Box<dyn Device>> {
    let mut device = TapDevice::open(name, "tap%d", None, false)?;
    device.own_mac = Some(own);
    Ok(Box::new(device))
}

fn mac(args: &Args, port: u8) -> Result<Option<MacAddr>> {
    match args.text(&MAC) {
        Some("fixed") => Ok(Some(MacAddr([0x02, b'd', b't', b'a', b'p', port]))),
        _ => args.mac(&MAC),
    }
}

/// The kernel would cut a long name short, and put a number in place of `%d`.
fn check_name(name: &str, longest: usize) -> Result<()> {
    let is_odd = |byte: u8| byte.is_ascii_whitespace() || b"/:%\0\x0b\xa0".contains(&byte);
    if name.len() <= longest && !name.bytes().any(is_odd) && !matches!(name, "." | "..") {
        return Ok(());
    }
    Err(Error::config(format!("`{name}` cannot be the name of an interface"))
        .with_remedy("use at most 15 bytes, with no space, `/`, `:` or `%`"))
}
