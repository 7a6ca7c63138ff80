//! VFIO's ioctls.
#![expect(unsafe_code, reason = "ioctls")]

use std::ffi::CStr;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd};

use pollmode_mbuf::Region;
use vfio_bindings::bindings::vfio as sys;

/// Each is an offset from `VFIO_BASE`.
#[derive(Clone, Copy)]
enum Call {
    SetIommu = 2,
    GroupStatus = 3,
    SetContainer = 4,
    OpenDevice = 6,
    RegionInfo = 8,
    InterruptInfo = 9,
    SetInterrupts = 10,
    Reset = 11,
    Map = 13,
    Unmap = 14,
}

/// # Safety
/// `argument` is what the kernel expects for `call`.
unsafe fn ioctl<T>(file: &File, call: Call, argument: *mut T) -> io::Result<i32> {
    let request = libc::_IO(sys::VFIO_TYPE.into(), sys::VFIO_BASE + call as u32);
    // SAFETY: the caller's promise.
    match unsafe { libc::ioctl(file.as_raw_fd(), request, argument) } {
        -1 => Err(io::Error::last_os_error()),
        result => Ok(result),
    }
}

/// Makes a call with its own structure, which the kernel touches only as far as `argsz` says.
macro_rules! exchange {
    ($file:expr, $call:ident, $structure:ident { $($field:ident),* }) => {{
        let mut structure = sys::$structure::default();
        structure.argsz = size_of_val(&structure) as u32;
        $(structure.$field = $field;)*
        // SAFETY: the structure states its own size, and holds no pointer that the kernel writes through.
        unsafe { ioctl($file, Call::$call, &raw mut structure) }.map(|_| structure)
    }};
}

/// Whether no device in the group has another kernel driver.
pub(super) fn is_viable(group: &File) -> io::Result<bool> {
    Ok(exchange!(group, GroupStatus, vfio_group_status {})?.flags & sys::VFIO_GROUP_FLAGS_VIABLE
        != 0)
}

pub(super) fn set_container(group: &File, container: &File, has_iommu: bool) -> io::Result<()> {
    let kind = if has_iommu { sys::VFIO_TYPE1v2_IOMMU } else { sys::VFIO_NOIOMMU_IOMMU };
    // SAFETY: the first reads a descriptor, and the second takes a number in place of a pointer.
    unsafe {
        ioctl(group, Call::SetContainer, &mut container.as_raw_fd())?;
        ioctl(container, Call::SetIommu, std::ptr::without_provenance_mut::<u8>(kind as usize))
            .map(drop)
    }
}

pub(super) fn open_device(group: &File, address: &CStr) -> io::Result<File> {
    // SAFETY: it only reads the string, and returns a new descriptor.
    unsafe { Ok(File::from_raw_fd(ioctl(group, Call::OpenDevice, address.as_ptr().cast_mut())?)) }
}

/// Where in the device's file a BAR is.
pub(super) fn bar(device: &File, index: u32) -> io::Result<Range<u64>> {
    let info = exchange!(device, RegionInfo, vfio_region_info { index })?;
    Ok(info.offset..info.offset + info.size)
}

/// Where in the device's file its configuration space is.
pub(super) fn config_space(device: &File) -> io::Result<Range<u64>> {
    bar(device, sys::VFIO_PCI_CONFIG_REGION_INDEX)
}

pub(super) fn reset(device: &File) -> io::Result<()> {
    // SAFETY: it takes no argument.
    unsafe { ioctl(device, Call::Reset, std::ptr::null_mut::<u8>()) }.map(drop)
}

pub(super) fn count_vectors(device: &File) -> io::Result<u32> {
    let index = sys::VFIO_PCI_MSIX_IRQ_INDEX;
    Ok(exchange!(device, InterruptInfo, vfio_irq_info { index })?.count)
}

/// Sends the first MSI-X vectors to `events`. With none, it turns MSI-X off.
/// Returns false, with none attached, if the host has too few.
pub(super) fn set_vectors(device: &File, events: &[BorrowedFd<'_>]) -> io::Result<bool> {
    set_interrupts(device, sys::VFIO_PCI_MSIX_IRQ_INDEX, events)
}

/// Has the kernel signal `event` when it wants the device back.
pub(super) fn watch_requests(device: &File, event: BorrowedFd<'_>) -> io::Result<()> {
    set_interrupts(device, sys::VFIO_PCI_REQ_IRQ_INDEX, &[event]).map(drop)
}

fn set_interrupts(device: &File, index: u32, events: &[BorrowedFd<'_>]) -> io::Result<bool> {
    let data = if events.is_empty() {
        sys::VFIO_IRQ_SET_DATA_NONE
    } else {
        sys::VFIO_IRQ_SET_DATA_EVENTFD
    };
    let size = (size_of::<sys::vfio_irq_set>() + size_of_val(events)) as u32;
    let flags = data | sys::VFIO_IRQ_SET_ACTION_TRIGGER;
    let mut words = vec![size, flags, index, 0, events.len() as u32];
    words.extend(events.iter().map(|event| event.as_raw_fd().cast_unsigned()));
    // SAFETY: those are the fields of a `vfio_irq_set`, and as many descriptors as it counts.
    unsafe { ioctl(device, Call::SetInterrupts, words.as_mut_ptr()) }.map(|fewer| fewer == 0)
}

/// Lets the container's devices read and write `region` at `iova`. A region holds only plain bytes.
pub(super) fn map(container: &File, region: &Region, iova: u64) -> io::Result<()> {
    let flags = sys::VFIO_DMA_MAP_FLAG_READ | sys::VFIO_DMA_MAP_FLAG_WRITE;
    let (vaddr, size) = (region.base().as_ptr().expose_provenance() as u64, region.size() as u64);
    exchange!(container, Map, vfio_iommu_type1_dma_map { flags, vaddr, iova, size }).map(drop)
}

pub(super) fn unmap(container: &File, addresses: &Range<u64>) -> io::Result<()> {
    let (iova, size) = (addresses.start, addresses.end - addresses.start);
    exchange!(container, Unmap, vfio_iommu_type1_dma_unmap { iova, size }).map(drop)
}
