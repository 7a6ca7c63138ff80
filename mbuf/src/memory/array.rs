//! A slice that has a region to itself.
#![expect(unsafe_code, reason = "turns a mapping into a slice")]

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::{ptr, slice};

use super::{Hugepages, MemoryError, Placement, Region};

/// A smaller array would waste most of a hugepage, and needs few of the TLB's entries anyway.
const LEAST_FOR_HUGEPAGES: usize = 1 << 20;

/// Like a `Box<[T]>`, but faulted in at once, and on hugepages if it is large and the host has them.
pub struct HugeArray<T> {
    region: Region,
    /// This many elements are initialised.
    len: usize,
    elements: PhantomData<T>,
}

impl<T> HugeArray<T> {
    /// An array of `len` elements, each made from its index.
    pub fn new(len: usize, element: impl FnMut(usize) -> T) -> Result<Self, MemoryError> {
        Self::placed(len, Placement::default(), element)
    }

    /// The same, with the hugepages and the node of `placement`. It is private whatever that says.
    pub fn placed(
        len: usize,
        Placement { hugepages, node, .. }: Placement,
        mut element: impl FnMut(usize) -> T,
    ) -> Result<Self, MemoryError> {
        const { assert!(align_of::<T>() <= 4096, "a region is aligned to a page") };
        let size = len.saturating_mul(size_of::<T>());
        let hugepages = if size < LEAST_FOR_HUGEPAGES { Hugepages::Never } else { hugepages };
        // A table may have thousands of arrays, so it does without a page that it would leave half empty.
        let largest =
            if hugepages == Hugepages::Prefer { size.saturating_mul(2) } else { usize::MAX };
        let placement = Placement { hugepages, node, ..Placement::default() };
        let region = Region::on_pages_up_to(largest, size, placement)?;
        let mut array = Self { region, len: 0, elements: PhantomData };
        for index in 0..len {
            // SAFETY: the region has room for `len` elements, and is aligned for them.
            unsafe { array.start().add(index).write(element(index)) };
            array.len += 1;
        }
        Ok(array)
    }

    /// The bytes that it has mapped.
    pub fn memory(&self) -> usize {
        self.region.size()
    }

    #[inline(always)]
    fn start(&self) -> *mut T {
        self.region.base().as_ptr().cast()
    }
}

impl<T> Deref for HugeArray<T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        // SAFETY: that many elements are initialised, in a private region that `self` owns.
        unsafe { slice::from_raw_parts(self.start(), self.len) }
    }
}

impl<T> DerefMut for HugeArray<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`, and `self` is borrowed exclusively.
        unsafe { slice::from_raw_parts_mut(self.start(), self.len) }
    }
}

impl<T> Drop for HugeArray<T> {
    fn drop(&mut self) {
        // SAFETY: the elements are initialised, and not used again.
        unsafe { ptr::drop_in_place(&raw mut **self) };
    }
}
