//! An IOMMU group, and the memory that is mapped for its devices.

use std::collections::BTreeSet;
use std::ffi::CString;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::{Arc, Mutex};

use pollmode_mbuf::Region;
use rustix::io::Errno;

use super::{ioctl, physical};
use crate::base::busy_retry::BusyRetry;
use crate::base::error::OrCannot;
use crate::base::lock::lock;
use crate::driver::pci::Function;
use crate::driver::shared::{BusAddresses, Memory};
use crate::driver::{Host, WeakMap};
use crate::{Error, Pool, Result};

/// The addresses that we choose lie above the window for interrupts, and low enough for any IOMMU.
const FIRST_ADDRESS: u64 = 1 << 32;
/// So that the IOMMU can use large pages too.
const ALIGNMENT: u64 = 2 << 20;

/// What keeps a device from memory that was not mapped for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Protection {
    /// An IOMMU.
    Iommu,
    /// Nothing: VFIO's no-IOMMU mode, in which DMA memory and pools must be on hugepages.
    /// Choose it only if the user gives the argument `noiommu=1`, which the error messages name.
    None,
}

pub(super) struct Group {
    file: File,
    container: File,
    pub(super) protection: Protection,
    in_use: Mutex<InUse>,
}

#[derive(Default)]
struct InUse {
    devices: BTreeSet<String>,
    /// The mapped ranges of I/O virtual addresses, sorted.
    addresses: Vec<Range<u64>>,
}

fn open(path: &str) -> io::Result<File> {
    File::options().read(true).write(true).open(path)
}

impl Group {
    /// A group can be opened only once, so a runtime's ports share it.
    pub(super) fn of(
        function: &Function,
        protection: Protection,
        host: &mut Host,
    ) -> Result<Arc<Self>> {
        let path = Self::path(function, protection)?;
        host.shared::<WeakMap<_, _>>().get(path, |path| Self::open(path, function, protection))
    }

    fn open(path: &str, function: &Function, protection: Protection) -> Result<Arc<Self>> {
        let file = match BusyRetry::On.on_io_error(Errno::BUSY, || open(path)) {
            Err(error) if error.raw_os_error() == Some(libc::EBUSY) => {
                let cause = format!("{function} is in use, or another in its IOMMU group is");
                let remedy = format!("stop what has it; `fuser {path}` shows that");
                return Err(Error::runtime(cause).with_remedy(remedy));
            }
            Err(error) if error.raw_os_error() == Some(libc::EPERM) => {
                return Err(Error::runtime(format!("cannot open {path}: {error}"))
                    .with_remedy("grant CAP_SYS_RAWIO"));
            }
            result => result.or_cannot(format!("open {path}"))?,
        };
        if !ioctl::is_viable(&file).or_cannot(format!("examine {path}"))? {
            let cause =
                format!("the kernel drives another device in the IOMMU group of {function}");
            let devices = format!("/sys/bus/pci/devices/{}/iommu_group/devices", function.0);
            return Err(
                Error::runtime(cause).with_remedy(format!("bind all in {devices} to vfio-pci"))
            );
        }
        let container = open("/dev/vfio/vfio").or_cannot("open /dev/vfio/vfio")?;
        let remedy = "load vfio_iommu_type1, and turn interrupt remapping on; `dmesg` says more";
        ioctl::set_container(&file, &container, protection == Protection::Iommu)
            .or_cannot("set up the IOMMU")
            .map_err(|error| error.with_remedy(remedy))?;
        Ok(Arc::new(Self { file, container, protection, in_use: Mutex::default() }))
    }

    /// The group's device file, if the function is ready to be used in this way.
    fn path(function: &Function, protection: Protection) -> Result<String> {
        let driver = function.driver();
        let Some(number) = function.iommu_group().filter(|_| driver.as_deref() == Some("vfio-pci"))
        else {
            let user = function
                .interface()
                .map(|name| format!(", and the host uses it as `{name}`"))
                .unwrap_or_default();
            let cause = format!(
                "{function} is bound to {}, not to vfio-pci{user}",
                driver.as_deref().unwrap_or("no driver")
            );
            return Err(Error::runtime(cause)
                .with_remedy(format!("run `sudo pollmode devices bind {}`", function.0)));
        };
        let unprotected = format!("/dev/vfio/noiommu-{number}");
        match (protection, Path::new(&unprotected).exists()) {
            (Protection::Iommu, false) => Ok(format!("/dev/vfio/{number}")),
            (Protection::None, true) => Ok(unprotected),
            (Protection::Iommu, true) => Err(Error::runtime(format!(
                "{function} has no IOMMU, so it could overwrite any memory"
            ))
            .with_remedy("turn the IOMMU on, or accept that with `noiommu=1`")),
            (Protection::None, false) => Err(Error::runtime(format!("{function} has an IOMMU"))
                .with_remedy("leave out `noiommu`")),
        }
    }

    pub(super) fn open_device(&self, function: &Function) -> Result<File> {
        let mut taken = lock(&self.in_use);
        if taken.devices.contains(&function.0) {
            return Err(
                Error::config(format!("another port has {function}")).with_remedy("name it once")
            );
        }
        let address = CString::new(function.0.as_str()).map_err(Error::config)?;
        let file =
            ioctl::open_device(&self.file, &address).or_cannot(format!("open {function}"))?;
        taken.devices.insert(function.0.clone());
        Ok(file)
    }

    pub(super) fn release_device(&self, function: &Function) {
        lock(&self.in_use).devices.remove(&function.0);
    }

    pub(super) fn map(self: &Arc<Self>, owner: Owner) -> Result<DmaMapping> {
        let region = owner.region();
        if self.protection == Protection::None {
            let addresses = physical::addresses(region)?;
            return Ok(DmaMapping::physical(owner, addresses));
        }
        let (taken, len) = (&mut lock(&self.in_use).addresses, region.size() as u64);
        let (mut start, mut position) = (FIRST_ADDRESS, 0);
        while let Some(next) = taken.get(position).filter(|next| next.start < start + len) {
            (start, position) = (next.end.next_multiple_of(ALIGNMENT), position + 1);
        }
        match ioctl::map(&self.container, region, start) {
            Err(error) if error.raw_os_error() == Some(libc::ENOMEM) => {
                let cause = format!("cannot lock {} KiB for the device: {error}", len >> 10);
                let remedy = "raise `ulimit -l` or LimitMEMLOCK, or grant CAP_IPC_LOCK";
                return Err(Error::runtime(cause).with_remedy(remedy));
            }
            result => result.or_cannot("map memory for the device")?,
        }
        taken.insert(position, start..start + len);
        Ok(DmaMapping {
            addresses: BusAddresses::starting_at(start),
            iommu: Some((Arc::clone(self), start..start + len)),
            owner,
        })
    }
}

/// What keeps mapped memory alive.
pub(super) enum Owner {
    Region(Region),
    Pool(Pool),
    /// It is ours, and not a peer's.
    Shared(Memory),
}

impl Owner {
    #[inline]
    fn region(&self) -> &Region {
        match self {
            Self::Region(region) => region,
            Self::Pool(pool) => pool.region(),
            Self::Shared(memory) => memory.region().expect("only our own memory is mapped"),
        }
    }
}

/// Memory that a device can reach, from [`PciDevice::map_pool`](super::PciDevice::map_pool).
///
/// It keeps the memory alive, and unmaps it when dropped. Stop the device before that.
pub struct DmaMapping {
    pub(crate) addresses: BusAddresses,
    iommu: Option<(Arc<Group>, Range<u64>)>,
    owner: Owner,
}

impl DmaMapping {
    pub(super) fn physical(owner: Owner, addresses: BusAddresses) -> Self {
        Self { addresses, iommu: None, owner }
    }

    /// The address at which the device finds `bytes`, such as a packet's data.
    ///
    /// It is `None` if they are in other memory, or if they cross a hugepage and there is no IOMMU. A
    /// [stride](crate::driver::BufferNeeds::stride) that is a power of two prevents the latter.
    #[inline(always)]
    pub fn address_of(&self, bytes: &[u8]) -> Option<u64> {
        let offset = bytes.as_ptr().addr().checked_sub(self.region().base().addr().get())?;
        self.address_at(offset, bytes.len())
    }

    /// The address of `len` bytes at `offset`, such as a [posted buffer](crate::driver::RxBuffer::offset), if the device
    /// sees them in one piece.
    #[inline(always)]
    pub fn address_at(&self, offset: usize, len: usize) -> Option<u64> {
        let last = offset.checked_add(len.saturating_sub(1))?;
        (last < self.region().size() && self.addresses.is_one_page(offset, last))
            .then(|| self.addresses.of(offset))
    }

    #[inline]
    pub(super) fn region(&self) -> &Region {
        self.owner.region()
    }
}

impl Drop for DmaMapping {
    fn drop(&mut self) {
        // If it fails, the addresses stay taken until the group is closed.
        if let Some((group, addresses)) = &self.iommu
            && ioctl::unmap(&group.container, addresses).is_ok()
        {
            lock(&group.in_use).addresses.retain(|taken| taken != addresses);
        }
    }
}
