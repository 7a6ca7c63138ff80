//! One of the kernel's network interfaces, followed by its index whatever it is renamed to.

use std::cell::Cell;
use std::ffi::c_int;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fs, io};

use super::ethtool::LinkMode;
use super::ifreq::{Netdevice, Setting};
use super::netlink::{self, LinkInfo};
use crate::base::error::OrCannot;
use crate::driver::{FlowControl, Handover, Ledger, Predecessor, Status};
use crate::header::MacAddr;
use crate::{Error, Result, logging};

/// How long a link's speed is cached. Reading it can take a command to the card's firmware.
const LINK_MODE_LIFETIME: Duration = Duration::from_secs(1);

/// An interface that was named by the user. Dropping it undoes what was changed.
///
/// If it is deleted, the next one to have the name that the user gave takes its place.
pub(crate) struct Interface {
    /// This may be an alternative name.
    given_name: String,
    /// `None` once it is gone, since another may then come with the same index.
    index: Cell<Option<c_int>>,
    /// It serves for ioctls as for netlink, and remembers its network namespace.
    socket: Arc<OwnedFd>,
    changes: Changes,
    /// The last reading and its time, while the link stays up.
    link_mode: Cell<Option<(LinkMode, Instant)>>,
    /// That of its port, from a start until the next stop.
    handover: Option<Handover>,
}

/// What is to be undone, and on which interface.
#[derive(Default)]
struct Changes {
    index: c_int,
    /// The MTU that it had, and the one that it was given.
    raised_mtu: Option<(u32, u32)>,
    offloads_turned_off: Vec<&'static str>,
    /// The flow control that it had.
    flow_control: Option<FlowControl>,
    brought_up: bool,
}

/// What an interface is like at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Snapshot {
    pub(crate) index: c_int,
    pub(crate) mac: MacAddr,
    pub(crate) mtu: u32,
    /// Whether the administrator has it up.
    pub(crate) enabled: bool,
    /// Whether it has a carrier too.
    pub(crate) running: bool,
    link_mode: LinkMode,
    /// One of `ARPHRD_*`.
    kind: u16,
}

impl Snapshot {
    pub(crate) fn is_loopback(&self) -> bool {
        self.kind == libc::ARPHRD_LOOPBACK
    }

    pub(crate) fn status(&self) -> Status {
        let mtu = Some(u16::try_from(self.mtu).unwrap_or(u16::MAX));
        let LinkMode { speed: link_speed, duplex: link_duplex } = self.link_mode;
        Status { mtu, link_up: self.running, link_speed, link_duplex, ..Status::up(self.mac) }
    }

    /// The best guess about an interface that can no longer be asked.
    pub(crate) fn presumed(self, mac: Option<MacAddr>) -> Self {
        Self { mac: mac.unwrap_or(self.mac), running: true, ..self }
    }

    /// The state of an interface that has been deleted.
    pub(crate) fn gone(self) -> Self {
        Self { enabled: false, running: false, link_mode: LinkMode::default(), ..self }
    }
}

impl Interface {
    /// Finds an Ethernet interface. This needs no privilege.
    pub(crate) fn find(name: &str) -> Result<(Self, Snapshot)> {
        let interface = Self {
            given_name: name.to_owned(),
            index: None.into(),
            socket: Arc::new(netlink::open().or_cannot("open a netlink socket")?),
            changes: Changes::default(),
            link_mode: None.into(),
            handover: None,
        };
        let snapshot = interface.snapshot()?;
        if snapshot.kind != libc::ARPHRD_ETHER && !snapshot.is_loopback() {
            let foreign = Error::runtime(format!("`{name}` is not an Ethernet interface"));
            return Err(foreign.with_remedy("name one that `ip link` shows as link/ether"));
        }
        Ok((interface, snapshot))
    }

    /// Likewise, for a port that is going to use it.
    pub(crate) fn open(name: &str) -> Result<(Self, Snapshot)> {
        Self::find(name).inspect(|(_, seen)| {
            if !seen.enabled {
                logging::warn!("`{name}` is down, so nothing passes until `ip link set {name} up`");
            }
        })
    }

    /// The name that it has now, or if it is gone, the one that the user gave.
    pub(crate) fn name(&self) -> String {
        self.netdevice().map_or_else(|_| self.given_name.clone(), |(_, device)| device.name())
    }

    pub(super) fn socket(&self) -> Arc<OwnedFd> {
        Arc::clone(&self.socket)
    }

    pub(crate) fn snapshot(&self) -> Result<Snapshot> {
        let name = &self.given_name;
        // It may be renamed between two ioctls.
        match self.read_snapshot().or_else(|_| self.read_snapshot()) {
            Err(error) if error.raw_os_error() == Some(libc::ENODEV) => {
                Err(Error::runtime(format!("there is no interface `{name}`"))
                    .with_choices(name, names().iter().map(String::as_str)))
            }
            result => result.or_cannot(format!("query `{name}`")),
        }
    }

    fn read_snapshot(&self) -> io::Result<Snapshot> {
        let (index, device) = self.netdevice()?;
        let (flags, (kind, mac), mtu) = (device.flags()?, device.address()?, device.mtu()?);
        if device.index()? != index {
            return Err(io::ErrorKind::Interrupted.into());
        }
        let running = flags & libc::IFF_RUNNING != 0;
        let cached = self.link_mode.get().filter(|(_, time)| time.elapsed() < LINK_MODE_LIFETIME);
        let read = || (device.link_mode(), Instant::now());
        self.link_mode.set(running.then(|| cached.unwrap_or_else(read)));
        Ok(Snapshot {
            index,
            mac,
            mtu,
            enabled: flags & libc::IFF_UP != 0,
            running,
            link_mode: self.link_mode.get().map(|(mode, _)| mode).unwrap_or_default(),
            kind,
        })
    }

    fn netdevice(&self) -> io::Result<(c_int, Netdevice<'_>)> {
        let with_index =
            |index| Some((index, Netdevice::with_index(self.socket.as_fd(), index).ok()?));
        let (index, device) = (self.index.take().and_then(with_index))
            .or_else(|| with_index(self.index_of(&self.given_name)?))
            .ok_or_else(|| io::Error::from_raw_os_error(libc::ENODEV))?;
        self.index.set(Some(index));
        Ok((index, device))
    }

    fn index_of(&self, name: &str) -> Option<c_int> {
        // Only netlink takes an alternative name that is too long for an ioctl.
        let by_netlink =
            || Netdevice::named(self.socket.as_fd(), &LinkInfo::of(name).ok()?.name()?);
        Netdevice::named(self.socket.as_fd(), name).or_else(by_netlink)?.index().ok()
    }

    /// What was changed on the interface with this index. Nothing can be undone on one that it has replaced.
    fn changes_to(&mut self, index: c_int) -> &mut Changes {
        if self.changes.index != index {
            self.changes = Changes { index, ..Changes::default() };
        }
        &mut self.changes
    }

    /// If its port is restarting, leaves the changes to the device that starts next, which may be another.
    /// Undoing them in between would lose long frames, uncounted.
    pub(crate) fn hand_over(&mut self) {
        if let Some(handover) = self.handover.take().filter(Handover::is_restarting) {
            handover.leave(Self {
                given_name: self.given_name.clone(),
                index: self.index.clone(),
                socket: self.socket(),
                changes: std::mem::take(&mut self.changes),
                handover: None,
                link_mode: None.into(),
            });
        }
    }

    /// Takes on the changes that were handed over. A raised MTU is kept only as far as `port_mtu` needs it.
    pub(crate) fn take_over(&mut self, handover: &Handover, port_mtu: Option<u16>) {
        self.handover = Some(handover.clone());
        let Ok((index, _)) = self.netdevice() else { return };
        for mut old in handover.take(|old: &Self| old.changes.index == index) {
            let changes = self.changes_to(index);
            changes.offloads_turned_off.append(&mut old.changes.offloads_turned_off);
            changes.flow_control = old.changes.flow_control.take().or(changes.flow_control);
            changes.brought_up |= std::mem::take(&mut old.changes.brought_up);
            if let Some((original, raised)) = old.changes.raised_mtu {
                let kept = port_mtu.map_or(original, u32::from).max(original).min(raised);
                changes.raised_mtu = Some((original, kept));
                // Dropping `old` lowers it that far.
                old.changes.raised_mtu = Some((kept, raised));
            }
        }
    }

    /// Makes the MTU at least `mtu`, until this is dropped. Lowering it would hurt the host's traffic.
    pub(crate) fn raise_mtu(&mut self, mtu: u32) -> Result<()> {
        let (Snapshot { index, mtu: current, .. }, name) = (self.snapshot()?, self.name());
        if current < mtu {
            // A bridge would drop what its members cannot carry, and never follow their MTU again.
            if self.link_info().is_some_and(|info| info.is("bridge")) {
                return Err(Error::runtime(format!(
                    "the bridge `{name}` has an MTU of {current}, not {mtu}"
                ))
                .with_remedy("raise that of its members, or ask for shorter frames"));
            }
            let outcome = self.netdevice().and_then(|(_, device)| device.set(Setting::Mtu(mtu)));
            let remedy =
                if outcome.as_ref().is_err_and(|it| it.kind() == io::ErrorKind::PermissionDenied) {
                    format!("run `ip link set {name} mtu {mtu}` as root, or ask for shorter frames")
                } else {
                    "ask for shorter frames, or raise the MTU of any interface below it".to_owned()
                };
            outcome
                .or_cannot(format!("raise the MTU of `{name}` from {current} to {mtu}"))
                .map_err(|error| error.with_remedy(remedy))?;
            let raised = &mut self.changes_to(index).raised_mtu;
            *raised = Some((raised.map_or(current, |(original, _)| original), mtu));
        }
        Ok(())
    }

    /// Brings it up if it is down, until this is dropped.
    pub(crate) fn bring_up(&mut self) -> Result<()> {
        let Snapshot { index, enabled, .. } = self.snapshot()?;
        if !enabled {
            self.set(Setting::Enabled(true))?;
            self.changes_to(index).brought_up = true;
        }
        Ok(())
    }

    /// Turns off those of these offloads that are on and can be changed, until this is dropped.
    pub(crate) fn turn_off(&mut self, offloads: &[&'static str]) -> Result<()> {
        let Ok((index, device)) = self.netdevice() else { return Ok(()) };
        let on = device.changeable_and_on(offloads);
        if on.is_empty() {
            return Ok(());
        }
        let name = device.name();
        let remedy = format!("run `ethtool -K {name} {} off` as root", on.join(" off "));
        device
            .set_features(&on, false)
            .or_cannot(format!("turn off {} on `{name}`", on.join(" and ")))
            .map_err(|error| error.with_remedy(remedy))?;
        let turned_off = &mut self.changes_to(index).offloads_turned_off;
        turned_off.retain(|offload| !on.contains(offload));
        turned_off.extend(on);
        Ok(())
    }

    /// Changes its flow control, until this is dropped.
    pub(crate) fn set_flow_control(&mut self, wanted: FlowControl) -> Result<()> {
        let change = |(index, device): (c_int, Netdevice<'_>)| {
            let before = device.flow_control();
            device.set_flow_control(wanted).map(|()| (index, before))
        };
        let (index, before) = self
            .netdevice()
            .and_then(change)
            .or_cannot(format!("set the flow control of `{}`", self.name()))?;
        let original = &mut self.changes_to(index).flow_control;
        *original = original.or(before);
        Ok(())
    }

    pub(crate) fn link_info(&self) -> Option<LinkInfo> {
        LinkInfo::with_index(self.socket.as_fd(), self.netdevice().ok()?.0)
    }

    pub(crate) fn is_veth(&self) -> bool {
        self.link_info().is_some_and(|info| info.is("veth"))
    }

    /// See [`LinkInfo::has_qdisc`].
    pub(super) fn has_qdisc(&self) -> bool {
        self.link_info().is_some_and(|info| info.has_qdisc())
    }

    /// The frames for which its card has had no room.
    pub(crate) fn rx_missed(&self) -> Option<u64> {
        let info = self.link_info()?;
        match self.ethtool().driver().as_deref() {
            Some("ena") => info.rx_dropped(),
            // Only `ethtool -S` has vmxnet3's count, once for each queue.
            Some("vmxnet3") => {
                let counts = self.ethtool().statistics().ok()?;
                Some(counts.iter().filter(|it| it.0.trim() == "pkts rx OOB").map(|it| it.1).sum())
            }
            _ => info.rx_missed(),
        }
    }

    /// See [`Device::card`](crate::driver::Device::card).
    pub(crate) fn card(&self) -> Option<String> {
        self.link_info().filter(|info| !info.is_virtual())?;
        let (driver, place) = (self.ethtool().driver()?, self.ethtool().bus_info()?);
        Some(format!(
            "{}, {driver}{}{place}",
            self.name(),
            if place.is_empty() { "" } else { " at " }
        ))
    }

    /// The NUMA node of the device behind the interface, if there is one.
    pub(crate) fn node(&self) -> Option<u32> {
        crate::base::sysfs::read(format!("/sys/class/net/{}/device/numa_node", self.name()))
    }

    /// For ethtool's requests, which fail if it is gone.
    pub(crate) fn ethtool(&self) -> Netdevice<'_> {
        self.netdevice().map_or(Netdevice::none(self.socket.as_fd()), |(_, device)| device)
    }

    /// The name of the interface with this index, in the same namespace.
    pub(crate) fn name_of(&self, index: u32) -> Option<String> {
        Netdevice::with_index(self.socket.as_fd(), index.cast_signed()).ok().map(Netdevice::name)
    }

    /// Changes a setting permanently, unlike [`raise_mtu`](Self::raise_mtu).
    pub(crate) fn set(&self, setting: Setting) -> Result<()> {
        let name = self.name();
        self.netdevice()
            .and_then(|(_, device)| device.set(setting))
            .or_cannot(format!("set {setting} on `{name}`"))
            .map_err(|error| {
                error.with_remedy(format!("run `ip link set {name} {setting}` as root"))
            })
    }
}

impl Predecessor for Interface {
    fn names_interface(&self) -> bool {
        true
    }

    /// It holds no frames, and undoes its changes as it is dropped.
    fn abandon(&mut self, _: &Ledger) {}
}

impl Drop for Interface {
    fn drop(&mut self) {
        self.hand_over();
        let Changes { index, raised_mtu, ref offloads_turned_off, flow_control, brought_up } =
            self.changes;
        let Some((_, device)) = self.netdevice().ok().filter(|&(now, _)| now == index) else {
            return;
        };
        // An MTU that somebody else has set since is theirs to keep.
        if let Some((original, raised)) = raised_mtu
            && device.mtu().is_ok_and(|now| now == raised)
            && let Err(error) = device.set(Setting::Mtu(original))
        {
            logging::warn!("cannot put the MTU of `{}` back to {original}: {error}", device.name());
        }
        if !offloads_turned_off.is_empty()
            && let Err(error) = device.set_features(offloads_turned_off, true)
        {
            let offloads = offloads_turned_off.join(" and ");
            logging::warn!("cannot turn {offloads} on again on `{}`: {error}", device.name());
        }
        if let Some(Err(error)) = flow_control.map(|original| device.set_flow_control(original)) {
            logging::warn!("cannot put the flow control of `{}` back: {error}", device.name());
        }
        if brought_up && let Err(error) = device.set(Setting::Enabled(false)) {
            logging::warn!("cannot take `{}` down again: {error}", device.name());
        }
    }
}

/// The names of the interfaces in this thread's namespace.
pub(crate) fn names() -> Vec<String> {
    let table = fs::read_to_string("/proc/thread-self/net/dev").unwrap_or_default();
    table.lines().filter_map(|line| Some(line.split_once(':')?.0.trim().to_owned())).collect()
}

/// The NUMA node of the card behind the interface `name`.
pub(crate) fn node(name: &str) -> Option<u32> {
    Interface::find(name).ok()?.0.node()
}

/// The name that `ip link` shows first for the interface that has `name`, or `name` if there is none.
pub(crate) fn main_name(name: &str) -> String {
    Interface::find(name).map_or_else(|_| name.to_owned(), |(interface, _)| interface.name())
}
