//! An allocator that counts each thread's calls. Linking this crate installs it.
#![expect(unsafe_code, reason = "an allocator is an unsafe trait")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

thread_local!(static CALLS: Cell<u64> = const { Cell::new(0) });

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every call goes on to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        CALLS.set(CALLS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        CALLS.set(CALLS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// How often this thread has allocated or freed.
pub fn on_this_thread() -> u64 {
    CALLS.get()
}

/// The bytes that the whole process has from the C library's allocator, its C code included.
pub fn bytes_in_use() -> usize {
    // SAFETY: it only reads the allocator's statistics.
    let heap = unsafe { libc::mallinfo2() };
    heap.uordblks + heap.hblkhd
}

/// Runs `work`, and fails if it allocates or frees.
#[track_caller]
pub fn forbidden<T>(work: impl FnOnce() -> T) -> T {
    let before = on_this_thread();
    let result = work();
    assert_eq!(on_this_thread(), before, "the poll loop used the allocator");
    result
}

#[test]
#[should_panic(expected = "used the allocator")]
fn an_allocation_is_noticed() {
    forbidden(|| std::hint::black_box(Box::new(1)));
}
