//! Small blocks of DMA memory, for descriptor rings and command buffers.
#![expect(unsafe_code, reason = "the device may write this memory at any time")]

use std::ptr::NonNull;
use std::sync::{Arc, Weak};

use super::{DmaMapping, Word};
use crate::{Error, Result};

/// Blocks are cut from mappings of at least this size, since an IOMMU allows only so many mappings.
const CHUNK_LEN: usize = 256 << 10;
/// A cache line, so that two queues' blocks never share one.
const MIN_ALIGN: usize = 64;
/// The smallest page. A mapping is aligned to that both for us and for the device.
const MAX_ALIGN: usize = 4096;

/// A bump allocator. A chunk is freed with its last block and no part of it is used twice, so blocks are zeroed.
#[derive(Default)]
pub(super) struct Allocator {
    chunk: Weak<DmaMapping>,
    used: usize,
}

impl Allocator {
    /// `map_new` maps new, zeroed memory of at least the given length.
    pub(super) fn alloc(
        &mut self,
        len: usize,
        align: usize,
        map_new: impl FnOnce(usize) -> Result<DmaMapping>,
    ) -> Result<DmaMemory> {
        if len == 0 || !align.is_power_of_two() || align > MAX_ALIGN {
            let wrong = Error::runtime(format!("cannot allocate {len} bytes aligned to {align}"));
            return Err(wrong.with_remedy(format!(
                "ask for some, aligned to a power of two up to {MAX_ALIGN}"
            )));
        }
        let block = |chunk: Arc<DmaMapping>, offset| {
            let address = chunk.address_at(offset, len)?;
            // SAFETY: `address_at` found the block inside the chunk.
            let start = unsafe { chunk.region().base().add(offset) };
            Some((DmaMemory { start, len, address, chunk }, offset + len))
        };
        let next = self.used.next_multiple_of(align.max(MIN_ALIGN));
        let (memory, used) = match self.chunk.upgrade().and_then(|chunk| block(chunk, next)) {
            Some(found) => found,
            None => block(Arc::new(map_new(len.max(CHUNK_LEN))?), 0).ok_or_else(|| {
                Error::runtime(format!("{len} bytes of DMA memory do not fit one hugepage"))
                    .with_remedy("use smaller rings, or an IOMMU")
            })?,
        };
        (self.chunk, self.used) = (Arc::downgrade(&memory.chunk), used);
        Ok(memory)
    }
}

/// A block that the device sees in one piece, from [`PciDevice::alloc_dma`](super::PciDevice::alloc_dma).
///
/// Accesses are volatile and have no [barrier](crate::driver::barrier). Stop the device before dropping it.
pub struct DmaMemory {
    start: NonNull<u8>,
    len: usize,
    address: u64,
    chunk: Arc<DmaMapping>,
}

// SAFETY: it owns its bytes as a `Box` would, and writes them only through `&mut`.
unsafe impl Send for DmaMemory {}
// SAFETY: as above.
unsafe impl Sync for DmaMemory {}

impl DmaMemory {
    /// The address at which the device finds its first byte.
    #[inline]
    pub fn address(&self) -> u64 {
        self.address
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// Its first byte, for a loop that has checked its bounds once.
    #[inline(always)]
    pub(crate) fn as_mut_ptr(&mut self) -> *mut u8 {
        self.start.as_ptr()
    }

    /// The word at a byte offset.
    ///
    /// # Panics
    /// If the word is outside the block, or not aligned to its width.
    #[inline(always)]
    #[track_caller]
    pub fn read<T: Word>(&self, offset: usize) -> T {
        // SAFETY: it is mapped and aligned, any bits are a `T`, and no thread can write it during a `&self`.
        unsafe { self.pointer::<T>(offset).read_volatile() }.swap_le()
    }

    /// Writes the word at a byte offset.
    ///
    /// # Panics
    /// As [`read`](Self::read) does.
    #[inline(always)]
    #[track_caller]
    pub fn write<T: Word>(&mut self, offset: usize, value: T) {
        // SAFETY: it is mapped and aligned, and blocks do not overlap.
        unsafe { self.pointer::<T>(offset).write_volatile(value.swap_le()) };
    }

    #[inline(always)]
    #[track_caller]
    fn pointer<T: Word>(&self, offset: usize) -> NonNull<T> {
        let width = size_of::<T>();
        let is_inside = self.len.checked_sub(width).is_some_and(|last| offset <= last);
        assert!(
            is_inside && offset.is_multiple_of(width),
            "a DMA word is out of bounds or misaligned"
        );
        // SAFETY: the word is inside the block.
        unsafe { self.start.add(offset).cast() }
    }
}

#[cfg(test)]
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind};

    use pollmode_mbuf::{Backing, Hugepages, Placement, Region};

    use super::*;
    use crate::driver::shared::BusAddresses;
    use crate::driver::vfio::group::Owner;

    const PAGE: usize = 1 << 20;

    /// As without an IOMMU: the device finds page N at (N + 1) GiB.
    #[expect(clippy::unnecessary_wraps, reason = "the allocator takes this signature")]
    fn map_new(len: usize) -> Result<DmaMapping> {
        let region = Region::new(len, Placement::new(Hugepages::Never, Backing::Private)).unwrap();
        let pages = (1..=len.div_ceil(PAGE) as u64).map(|page| page << 30).collect();
        Ok(DmaMapping::physical(Owner::Region(region), BusAddresses::of_pages(pages, PAGE)))
    }

    #[test]
    fn blocks_are_aligned_zeroed_and_apart_and_the_last_frees_their_chunk() {
        let mut allocator = Allocator::default();
        let mut blocks = [(1, 1), (1, 1), (4096, 4096), (100, 128), (CHUNK_LEN, 8)]
            .map(|(len, align)| allocator.alloc(len, align, map_new).unwrap());
        assert_eq!(
            blocks.each_ref().map(|block| block.address() - (1 << 30)),
            [0, 64, 4096, 8192, 0]
        );
        for block in &mut blocks {
            for offset in 0..block.len {
                assert_eq!(block.read::<u8>(offset), 0);
                block.write(offset, u8::MAX);
            }
        }
        let chunks = [0, 3, 4].map(|nth| Arc::downgrade(&blocks[nth].chunk));
        assert!(chunks[0].ptr_eq(&chunks[1]) && !chunks[0].ptr_eq(&chunks[2]));
        drop(blocks);
        assert!(chunks.iter().all(|chunk| chunk.strong_count() == 0));
    }

    #[test]
    fn impossible_blocks_and_words_are_refused() {
        let mut allocator = Allocator::default();
        for (len, align) in [(0, 8), (8, 0), (8, 24), (8, 8192), (PAGE + 1, 8)] {
            assert!(allocator.alloc(len, align, map_new).is_err(), "{len} aligned to {align}");
        }
        let mut block = allocator.alloc(20, 8, map_new).unwrap();
        block.write::<u64>(8, 0x0807_0605_0403_0201);
        assert_eq!((block.read::<u8>(8), block.read::<u16>(14)), (1, 0x0807));
        for offset in [4, 16, usize::MAX - 7] {
            assert!(catch_unwind(AssertUnwindSafe(|| block.read::<u64>(offset))).is_err());
        }
    }
}
