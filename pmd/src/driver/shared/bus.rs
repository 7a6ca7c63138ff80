//! Bus addresses (IOVAs): where a device finds our memory.

use std::sync::Arc;

/// The device's address for each offset in one mapping.
#[derive(Clone)]
pub(crate) struct BusAddresses {
    pages: Arc<[u64]>,
    page_shift: u32,
}

impl BusAddresses {
    /// For memory that the device sees in one piece.
    pub(crate) fn starting_at(address: u64) -> Self {
        Self { pages: [address].into(), page_shift: usize::BITS - 1 }
    }

    /// For memory whose pages lie anywhere. Nothing that is handed over may span two.
    pub(crate) fn of_pages(pages: Vec<u64>, page_size: usize) -> Self {
        Self { pages: pages.into(), page_shift: page_size.ilog2() }
    }

    /// The first address, if the device sees all in one piece.
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code, reason = "only AVX2 code asks"))]
    pub(crate) fn start_if_contiguous(&self) -> Option<u64> {
        (self.pages.len() == 1).then(|| self.pages[0])
    }

    /// Whether two offsets are in the same page.
    #[inline]
    pub(crate) fn is_one_page(&self, first: usize, last: usize) -> bool {
        first >> self.page_shift == last >> self.page_shift
    }

    /// `offset` must be within the mapping.
    #[inline(always)]
    pub(crate) fn of(&self, offset: usize) -> u64 {
        self.pages[offset >> self.page_shift] + (offset & ((1 << self.page_shift) - 1)) as u64
    }
}
