//! Regions of prefaulted memory, on the largest pages that the host has to give.

mod array;
pub mod barrier;
mod host;
mod mapping;
mod prefetch;

use std::io;
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;

pub use array::HugeArray;
pub use host::available_memory;
pub(crate) use host::cache_line_size;
use mapping::Mapping;
pub(crate) use prefetch::prefetch_once;
pub use prefetch::{prefetch, prefetch_for_write};

const GIB: usize = 1 << 30;
/// The smallest hugepage of x86-64, and of aarch64 with any size of base page.
const SMALL_HUGEPAGE: usize = 2 << 20;

/// Whether to use hugepages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Hugepages {
    /// Use them if the host has enough, and ordinary pages if not.
    #[default]
    Prefer,
    /// Fail without them.
    Require,
    /// Use ordinary pages.
    Never,
}

/// Who can map a region.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backing {
    /// This process alone.
    #[default]
    Private,
    /// Whoever is given its descriptor, a memfd that is sealed against resizing.
    Shared,
}

/// Where a region's pages come from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Placement {
    /// Whether to use hugepages.
    pub hugepages: Hugepages,
    /// Who can map the region.
    pub backing: Backing,
    /// The NUMA node to prefer.
    pub node: Option<u32>,
    /// Keep ordinary pages out of swap, as far as the locked-memory limit allows.
    pub lock: bool,
}

impl Placement {
    /// Memory on no particular node, and not locked.
    pub fn new(hugepages: Hugepages, backing: Backing) -> Self {
        Self { hugepages, backing, node: None, lock: false }
    }

    /// Prefers a NUMA node.
    #[must_use]
    pub fn on(self, node: Option<u32>) -> Self {
        Self { node, ..self }
    }
}

/// The kind of page that a region got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pages {
    /// The system's base pages.
    Ordinary,
    /// Hugepages of this many bytes.
    Huge(usize),
}

impl std::fmt::Display for Pages {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match *self {
            Self::Ordinary => f.write_str("ordinary pages"),
            Self::Huge(size) if size >= GIB => write!(f, "{} GiB hugepages", size / GIB),
            Self::Huge(size) => write!(f, "{} MiB hugepages", size >> 20),
        }
    }
}

/// Why a region could not be made.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum MemoryError {
    /// Hugepages were required and the host has too few.
    #[error("{pages} more free hugepages are needed; add that many to `sysctl vm.nr_hugepages`")]
    #[non_exhaustive]
    NoHugepages {
        /// How many pages of the default size the region takes.
        pages: usize,
    },
    /// Faulting the region in would get the process killed.
    #[error("{} MiB are needed and {} MiB are available; use fewer or smaller buffers", needed >> 20, available >> 20)]
    #[non_exhaustive]
    Shortage {
        /// Bytes asked for.
        needed: usize,
        /// Bytes that the host, or the control group, has left.
        available: usize,
    },
    /// The kernel refused.
    #[error("cannot map memory: {0}; use fewer or smaller buffers")]
    Map(#[from] io::Error),
}

/// The sizes to try for `len` bytes, in order. Large pages are scarce, and the default is 512 MiB on a kernel with
/// 64 KiB pages, so one that would be under half full comes last. Memory that requires hugepages keeps to the
/// default, since without an IOMMU a block must lie in one.
fn hugepage_sizes(len: usize, default_size: Option<usize>, hugepages: Hugepages) -> Vec<usize> {
    let filled = [Some(GIB), default_size].into_iter().flatten().filter(|size| len >= size / 2);
    let required = default_size.filter(|_| hugepages == Hugepages::Require);
    let mut sizes = Vec::new();
    for size in
        filled.chain(required).chain(default_size.map(|_| SMALL_HUGEPAGE)).chain(default_size)
    {
        if !sizes.contains(&size) {
            sizes.push(size);
        }
    }
    sizes
}

/// One contiguous, page-aligned, zeroed mapping whose pages are all present.
#[derive(Debug)]
pub struct Region {
    mapping: Mapping,
    pages: Pages,
}

impl Region {
    /// Maps at least `len` bytes.
    #[doc(hidden)]
    pub fn new(len: usize, placement: Placement) -> Result<Self, MemoryError> {
        Self::on_pages_up_to(usize::MAX, len, placement)
    }

    /// Likewise, on no hugepage that is larger than `largest`.
    fn on_pages_up_to(
        largest: usize,
        len: usize,
        placement: Placement,
    ) -> Result<Self, MemoryError> {
        let len = len.max(1);
        if placement.hugepages != Hugepages::Never {
            let default_size = host::default_hugepage_size();
            for size in hugepage_sizes(len, default_size, placement.hugepages)
                .into_iter()
                .filter(|&size| size <= largest)
            {
                if let Ok(region) = Self::map(len, Pages::Huge(size), placement) {
                    return Ok(region);
                }
            }
            if placement.hugepages == Hugepages::Require {
                let pages = len.div_ceil(default_size.unwrap_or(SMALL_HUGEPAGE));
                return Err(MemoryError::NoHugepages { pages });
            }
        }
        if let Some(available) = available_memory().filter(|&available| available < len) {
            return Err(MemoryError::Shortage { needed: len, available });
        }
        Ok(Self::map(len, Pages::Ordinary, placement)?)
    }

    fn map(len: usize, pages: Pages, placement: Placement) -> io::Result<Self> {
        let mapping = match placement.backing {
            Backing::Shared => Mapping::shared(len, pages)?,
            Backing::Private => Mapping::private(len, pages)?,
        };
        if let Some(node) = placement.node {
            mapping.prefer_node(node);
        }
        mapping.prefault()?;
        if placement.lock && pages == Pages::Ordinary {
            mapping.lock_if_allowed();
        }
        Ok(Self { mapping, pages })
    }

    /// The first byte.
    pub fn base(&self) -> NonNull<u8> {
        self.mapping.base()
    }

    /// The size in bytes, a whole number of pages.
    pub fn size(&self) -> usize {
        self.mapping.size()
    }

    /// The kind of page.
    pub fn pages(&self) -> Pages {
        self.pages
    }

    /// The file behind a shared region, to send to a peer.
    ///
    /// # Safety
    /// Writing to the file changes the region. Nobody who gets it may write bytes that a reference covers. In a
    /// pool, that leaves only the buffers that are lent to the writer.
    #[expect(unsafe_code, reason = "the caller vouches for whoever gets the file")]
    pub unsafe fn memfd(&self) -> Option<BorrowedFd<'_>> {
        self.mapping.descriptor()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_that_would_stay_half_empty_is_the_last_choice() {
        let in_mib = |len: usize, default_size: usize| -> Vec<_> {
            let sizes = hugepage_sizes(len << 20, Some(default_size << 20), Hugepages::Prefer);
            sizes.into_iter().map(|size| size >> 20).collect()
        };
        assert_eq!([in_mib(20, 2), in_mib(600, 2)], [&[2][..], &[1024, 2]]);
        assert_eq!([in_mib(20, 512), in_mib(300, 512)], [[2, 512], [512, 2]]);
        assert_eq!([in_mib(20, 1024), in_mib(600, 1024)], [[2, 1024], [1024, 2]]);
        assert_eq!(hugepage_sizes(20 << 20, None, Hugepages::Prefer), []);
        assert_eq!(hugepage_sizes(4 << 20, Some(GIB), Hugepages::Require), [GIB, SMALL_HUGEPAGE]);
    }
}
