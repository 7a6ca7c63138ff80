//! One open PCI function.

use std::fs::File;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};

use pollmode_mbuf::{Backing, Placement, Region};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::dma::Allocator;
use super::group::{Group, Owner};
use super::{Bar, DmaMapping, DmaMemory, Protection, ioctl};
use crate::base::error::OrCannot;
use crate::base::lock::lock;
use crate::driver::Host;
use crate::driver::interrupt::Interrupt;
use crate::driver::pci::{CONFIG_LEN, Function};
use crate::driver::shared::Memory;
use crate::{Error, Hugepages, Pool, Result, Sleeper};

/// The command register in configuration space, and two of its bits.
const COMMAND: usize = 4;
const MEMORY_SPACE: u16 = 1 << 1;
const BUS_MASTER: u16 = 1 << 2;

/// A PCI function that is open through VFIO. See [the module](super).
pub struct PciDevice {
    file: File,
    group: Arc<Group>,
    pub(crate) function: Function,
    /// Where in `file` its configuration space is.
    config_space: Range<u64>,
    allocator: Mutex<Allocator>,
    /// It is never cleared.
    requests: Interrupt,
}

impl PciDevice {
    /// Opens `function`, with its registers enabled and DMA disabled. Only one port can have it at a time.
    pub fn open(function: &Function, protection: Protection, host: &mut Host) -> Result<Self> {
        let group = Group::of(function, protection, host)?;
        let mut device = Self {
            requests: Interrupt::for_device()?,
            file: group.open_device(function)?,
            group,
            function: function.clone(),
            config_space: 0..0,
            allocator: Mutex::default(),
        };
        device.config_space =
            ioctl::config_space(&device.file).or_cannot("find the configuration space")?;
        ioctl::watch_requests(&device.file, device.requests.as_fd())
            .or_cannot("watch for the device's removal")?;
        device.disable_dma()?;
        Ok(device)
    }

    /// Whether the kernel is waiting for this to be dropped, because the function is being unplugged or unbound.
    /// Fail [`Device::service`](crate::driver::Device::service) then.
    pub fn is_wanted_back(&self) -> bool {
        let mut watched = [PollFd::new(&self.requests, PollFlags::IN)];
        poll(&mut watched, Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
    }

    /// Conventional configuration space, for [`pci::capabilities`](crate::driver::pci::capabilities).
    pub fn config(&self) -> Result<[u8; CONFIG_LEN]> {
        let mut config = [0; CONFIG_LEN];
        self.read_config(0, &mut config).map(|()| config)
    }

    /// Reads configuration space, which on PCI Express has 4096 bytes.
    pub fn read_config(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let position = self.config_position(offset, bytes.len())?;
        self.file.read_exact_at(bytes, position).or_cannot("read the configuration space")
    }

    /// Writes configuration space. The kernel ignores or emulates writes to the fields that it manages.
    ///
    /// The command register is refused, since [`enable_dma`](Self::enable_dma) guards it.
    pub fn write_config(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        let position = self.config_position(offset, bytes.len())?;
        if offset < COMMAND + 2 && offset + bytes.len() > COMMAND {
            return Err(Error::runtime("the command register cannot be written directly")
                .with_remedy("use `enable_dma` and `disable_dma`"));
        }
        self.file.write_all_at(bytes, position).or_cannot("write the configuration space")
    }

    fn config_position(&self, offset: usize, len: usize) -> Result<u64> {
        let Range { start, end } = self.config_space;
        (offset.saturating_add(len) as u64 <= end - start)
            .then(|| start + offset as u64)
            .ok_or_else(|| {
                Error::runtime(format!("the configuration space has no {len} bytes at {offset:#x}"))
            })
    }

    /// Makes it a bus master, so that it can reach memory and raise MSI-X interrupts.
    ///
    /// # Safety
    /// Until DMA is disabled, the device must write only to live [`DmaMemory`], and to buffers that the driver
    /// owns and holds no reference into. An IOMMU does not ensure that, since a pool is mapped whole.
    #[expect(unsafe_code, reason = "a device can then write under any reference into a pool")]
    pub unsafe fn enable_dma(&self) -> Result<()> {
        self.set_bus_master(BUS_MASTER)
    }

    /// Stops it from starting any DMA. Transfers under way may still finish, so stop its queues first.
    pub fn disable_dma(&self) -> Result<()> {
        self.set_bus_master(0)
    }

    fn set_bus_master(&self, bit: u16) -> Result<()> {
        let mut command = [0; 2];
        self.read_config(COMMAND, &mut command)?;
        let command = u16::from_le_bytes(command) & !BUS_MASTER | MEMORY_SPACE | bit;
        self.file
            .write_all_at(&command.to_le_bytes(), self.config_position(COMMAND, 2)?)
            .or_cannot("set the command register")
    }

    /// Disables DMA and MSI-X, and has the kernel reset the function, by FLR where it has that.
    ///
    /// BARs and DMA memory stay mapped. It fails if the function cannot be reset without others.
    pub fn reset(&self) -> Result<()> {
        // The kernel restores both after the reset.
        self.disable_dma()?;
        self.disable_msix();
        ioctl::reset(&self.file).or_cannot(format!("reset {}", self.function))
    }

    /// Maps one of the memory BARs, 0 to 5.
    pub fn map_bar(&self, index: u8) -> Result<Bar> {
        let map = |bar: Range<u64>| {
            Memory::map(self.file.as_fd(), bar.start, (bar.end - bar.start) as usize)
        };
        ioctl::bar(&self.file, index.into())
            .and_then(map)
            .map(Bar)
            .or_cannot(format!("map BAR {index}"))
    }

    /// Enables MSI-X vectors from 0 on, in place of any before. Give each receive queue its own.
    ///
    /// It returns fewer than `wanted` if the device has fewer, and none if the host cannot supply them.
    pub fn enable_msix(&self, wanted: u16) -> Result<Vec<MsixVector>> {
        self.disable_msix();
        let count = ioctl::count_vectors(&self.file).unwrap_or(0).min(wanted.into());
        let vectors = (0..count)
            .map(|_| Interrupt::for_device().map(MsixVector))
            .collect::<Result<Vec<_>>>()?;
        let events: Vec<_> = vectors.iter().map(AsFd::as_fd).collect();
        let has_all =
            count > 0 && ioctl::set_vectors(&self.file, &events).or_cannot("set up interrupts")?;
        Ok(if has_all { vectors } else { Vec::new() })
    }

    /// Turns MSI-X off, if it is on.
    pub fn disable_msix(&self) {
        // This fails if it is off already.
        let _ = ioctl::set_vectors(&self.file, &[]);
    }

    /// Allocates `len` zeroed bytes that the device can reach, on its NUMA node.
    ///
    /// `align` is a power of two up to 4096. Without an IOMMU, the block must fit one hugepage.
    pub fn alloc_dma(&self, len: usize, align: usize) -> Result<DmaMemory> {
        lock(&self.allocator).alloc(len, align, |len| {
            let placement =
                Placement::new(self.hugepages(), Backing::Private).on(self.function.node());
            self.group.map(Owner::Region(Region::new(len, placement).map_err(Error::runtime)?))
        })
    }

    /// The pages that its rings need. Physical addresses are stable only on hugepages.
    pub(crate) fn hugepages(&self) -> Hugepages {
        if self.group.protection == Protection::None {
            Hugepages::Require
        } else {
            Hugepages::Never
        }
    }

    /// Lets the device reach all the buffers of `pool`.
    pub fn map_pool(&self, pool: &Pool) -> Result<DmaMapping> {
        self.group.map(Owner::Pool(pool.clone()))
    }

    /// Lets it reach memory that this process created.
    pub(crate) fn map_memory(&self, memory: &Memory) -> Result<DmaMapping> {
        self.group.map(Owner::Shared(memory.clone()))
    }
}

impl Drop for PciDevice {
    fn drop(&mut self) {
        self.group.release_device(&self.function);
    }
}

/// One MSI-X vector. Its descriptor is a non-blocking eventfd that counts the interrupts.
#[derive(Clone)]
pub struct MsixVector(pub(crate) Interrupt);

impl MsixVector {
    /// Forgets past interrupts, and has `sleeper` wake at the next one.
    ///
    /// After this, unmask the queue's interrupt in the device and look at its ring once more.
    pub fn arm(&self, sleeper: &mut Sleeper) {
        self.0.arm(sleeper);
    }
}

impl AsFd for MsixVector {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
