//! One of the kernel's network interfaces.
#![expect(unsafe_code, reason = "interface ioctls have no safe wrapper")]

use std::ffi::c_int;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::{fmt, fs, io};

use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

use super::ethtool::Ethtool;
use crate::driver::Status;
use crate::error::Attempt;
use crate::header::MacAddr;
use crate::{Error, Result};

/// An interface that was named by the user. Dropping it undoes what was changed.
pub(crate) struct Interface {
    name: String,
    /// Any socket will do for ioctls, and it remembers its network namespace.
    socket: OwnedFd,
    /// The MTU that it had, and the one that it was given.
    raised_mtu: Option<(u32, u32)>,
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
    is_ethernet: bool,
}

impl Snapshot {
    pub(crate) fn status(&self) -> Status {
        let mtu = Some(u16::try_from(self.mtu).unwrap_or(u16::MAX));
        Status { mtu, link_up: self.running, ..Status::up(self.mac) }
    }

    /// The best guess about an interface that can no longer be asked.
    pub(crate) fn presumed(self, mac: Option<MacAddr>) -> Self {
        Self { mac: mac.unwrap_or(self.mac), running: true, ..self }
    }

    /// What is left to say of an interface that has been deleted.
    pub(crate) fn gone(self) -> Self {
        Self { enabled: false, running: false, ..self }
    }
}

/// What the control thread last saw of an interface, for the queues that send on it.
#[derive(Default)]
pub(crate) struct Conditions {
    mtu: AtomicU32,
    link_up: AtomicBool,
}

impl Conditions {
    pub(crate) fn publish(&self, seen: &Snapshot, port_mtu: Option<u16>) {
        self.mtu
            .store(port_mtu.map_or(seen.mtu, |mtu| seen.mtu.min(mtu.into())), Ordering::Relaxed);
        self.link_up.store(seen.running, Ordering::Relaxed);
    }

    #[inline]
    pub(crate) fn mtu(&self) -> usize {
        self.mtu.load(Ordering::Relaxed) as usize
    }

    #[inline]
    pub(crate) fn is_link_up(&self) -> bool {
        self.link_up.load(Ordering::Relaxed)
    }
}

/// The kernel's `struct ifreq`, with its union as plain bytes.
#[repr(C, align(8))]
struct Request {
    name: [u8; libc::IFNAMSIZ],
    value: [u8; 24],
}

const _: () = assert!(size_of::<Request>() >= size_of::<libc::ifreq>());

/// The requests that carry a value and no pointer.
#[derive(Clone, Copy)]
enum Ioctl {
    Index,
    Address,
    Flags,
    Mtu,
    Set(Setting),
}

#[derive(Clone, Copy)]
pub(crate) enum Setting {
    Enabled(bool),
    Mtu(u32),
    Address(MacAddr),
    QueueLength(u32),
}

impl fmt::Display for Setting {
    /// As `ip link set` spells it.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Enabled(is_up) => f.write_str(if *is_up { "up" } else { "down" }),
            Self::Mtu(mtu) => write!(f, "mtu {mtu}"),
            Self::Address(mac) => write!(f, "address {mac}"),
            Self::QueueLength(packets) => write!(f, "txqueuelen {packets}"),
        }
    }
}

impl Interface {
    /// Finds an Ethernet interface. This needs no privilege.
    pub(crate) fn find(name: &str) -> Result<(Self, Snapshot)> {
        let socket =
            socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None);
        let interface = Self {
            name: name.to_owned(),
            socket: socket.or_cannot("open a socket")?,
            raised_mtu: None,
        };
        let snapshot = interface.snapshot()?;
        if !snapshot.is_ethernet {
            let foreign = Error::runtime(format!("`{name}` is not an Ethernet interface"));
            return Err(foreign.with_remedy("name one that `ip link` shows as link/ether"));
        }
        Ok((interface, snapshot))
    }

    /// Likewise, for a port that is going to use it.
    pub(crate) fn open(name: &str) -> Result<(Self, Snapshot)> {
        Self::find(name).inspect(|(_, seen)| {
            if !seen.enabled {
                log::warn!("`{name}` is down, so nothing passes until `ip link set {name} up`");
            }
        })
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    pub(crate) fn snapshot(&self) -> Result<Snapshot> {
        match self.read_snapshot() {
            Err(error) if error.raw_os_error() == Some(libc::ENODEV) => {
                let table = fs::read_to_string("/proc/thread-self/net/dev").unwrap_or_default();
                let names = table.lines().filter_map(|line| Some(line.split_once(':')?.0.trim()));
                Err(Error::runtime(format!("there is no interface `{}`", self.name))
                    .with_choices(&self.name, names))
            }
            result => result.or_cannot(format!("query `{}`", self.name)),
        }
    }

    fn read_snapshot(&self) -> io::Result<Snapshot> {
        let number =
            |ioctl| self.ioctl(ioctl).map(|[a, b, c, d, ..]| c_int::from_ne_bytes([a, b, c, d]));
        let [low, high, ..] = self.ioctl(Ioctl::Flags)?;
        let flags = c_int::from(u16::from_ne_bytes([low, high]));
        let address = self.ioctl(Ioctl::Address)?;
        let kind = u16::from_ne_bytes([address[0], address[1]]);
        Ok(Snapshot {
            index: number(Ioctl::Index)?,
            mac: MacAddr(std::array::from_fn(|nth| address[2 + nth])),
            mtu: number(Ioctl::Mtu)?.cast_unsigned(),
            enabled: flags & libc::IFF_UP != 0,
            running: flags & libc::IFF_RUNNING != 0,
            is_ethernet: matches!(kind, libc::ARPHRD_ETHER | libc::ARPHRD_LOOPBACK),
        })
    }

    /// Makes the MTU at least `mtu`, until this is dropped. Lowering it would hurt the host's traffic.
    pub(crate) fn raise_mtu(&mut self, mtu: u32) -> Result<()> {
        let current = self.snapshot()?.mtu;
        if current < mtu {
            self.ioctl(Ioctl::Set(Setting::Mtu(mtu)))
                .or_cannot(format!("raise the MTU of `{}` from {current} to {mtu}", self.name))
                .map_err(|error| {
                    error.with_remedy(format!(
                        "run `ip link set {} mtu {mtu}` as root, or ask for shorter frames",
                        self.name
                    ))
                })?;
            self.raised_mtu =
                Some((self.raised_mtu.map_or(current, |(original, _)| original), mtu));
        }
        Ok(())
    }

    /// The NUMA node of the device behind the interface, if there is one.
    pub(crate) fn node(&self) -> Option<u32> {
        node(&self.name)
    }

    pub(crate) fn ethtool(&self) -> Ethtool<'_> {
        // No interface has an empty name.
        Ethtool { socket: self.socket.as_fd(), name: self.padded_name().unwrap_or_default() }
    }

    /// The name of the interface with this index, in the same namespace.
    pub(crate) fn name_of(&self, index: u32) -> Option<String> {
        rustix::net::netdevice::index_to_name(&self.socket, index).ok()
    }

    /// Changes a setting for good, unlike [`raise_mtu`](Self::raise_mtu).
    pub(crate) fn set(&self, setting: Setting) -> Result<()> {
        self.ioctl(Ioctl::Set(setting))
            .map(drop)
            .or_cannot(format!("set {setting} on `{}`", self.name))
            .map_err(|error| {
                error.with_remedy(format!("run `ip link set {} {setting}` as root", self.name))
            })
    }

    fn padded_name(&self) -> io::Result<[u8; libc::IFNAMSIZ]> {
        // The kernel would cut a long name short, or at a colon, and so find another interface.
        if self.name.len() >= libc::IFNAMSIZ || self.name.contains(['\0', ':']) {
            return Err(io::Error::from_raw_os_error(libc::ENODEV));
        }
        let mut name = [0; libc::IFNAMSIZ];
        name[..self.name.len()].copy_from_slice(self.name.as_bytes());
        Ok(name)
    }

    fn ioctl(&self, ioctl: Ioctl) -> io::Result<[u8; 24]> {
        let mut request = Request { name: self.padded_name()?, value: [0; 24] };
        let mut with = |code, value: &[u8]| {
            request.value[..value.len()].copy_from_slice(value);
            code
        };
        let code = match ioctl {
            Ioctl::Index => libc::SIOCGIFINDEX,
            Ioctl::Address => libc::SIOCGIFHWADDR,
            Ioctl::Flags => libc::SIOCGIFFLAGS,
            Ioctl::Mtu => libc::SIOCGIFMTU,
            Ioctl::Set(Setting::Enabled(is_up)) => {
                let [low, high, ..] = self.ioctl(Ioctl::Flags)?;
                let up = libc::IFF_UP as u16;
                let flags = u16::from_ne_bytes([low, high]) & !up | if is_up { up } else { 0 };
                with(libc::SIOCSIFFLAGS, &flags.to_ne_bytes())
            }
            Ioctl::Set(Setting::Mtu(mtu)) => with(libc::SIOCSIFMTU, &mtu.to_ne_bytes()),
            Ioctl::Set(Setting::Address(mac)) => {
                with(libc::SIOCSIFHWADDR, &[&libc::ARPHRD_ETHER.to_ne_bytes()[..], &mac.0].concat())
            }
            Ioctl::Set(Setting::QueueLength(packets)) => {
                with(libc::SIOCSIFTXQLEN, &packets.to_ne_bytes())
            }
        };
        // SAFETY: each of these requests reads and writes one `ifreq`, and follows no pointer in it.
        match unsafe { libc::ioctl(self.socket.as_raw_fd(), code as libc::Ioctl, &raw mut request) }
        {
            0 => Ok(request.value),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

impl Drop for Interface {
    fn drop(&mut self) {
        // An MTU that somebody else has set since is theirs to keep.
        if let Some((original, raised)) = self.raised_mtu
            && self.read_snapshot().is_ok_and(|now| now.mtu == raised)
            && let Err(error) = self.ioctl(Ioctl::Set(Setting::Mtu(original)))
        {
            log::warn!("cannot put the MTU of `{}` back to {original}: {error}", self.name);
        }
    }
}

/// The NUMA node of the card behind the interface `name`.
pub(crate) fn node(name: &str) -> Option<u32> {
    super::sysfs::read(format!("/sys/class/net/{name}/device/numa_node"))
}
