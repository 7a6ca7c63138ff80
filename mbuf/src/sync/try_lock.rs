//! A try-lock: workers take turns to use a value, and none of them waits for it.
#![expect(unsafe_code, reason = "a std mutex may enter the kernel on release, and poisons")]

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use crossbeam::utils::CachePadded;

use super::atomic::{AtomicBool, Ordering};

/// Guards a `T` for whoever gets there first. The others carry on with something else.
#[derive(Default)]
pub struct TryLock<T> {
    taken: CachePadded<AtomicBool>,
    value: UnsafeCell<T>,
}

// SAFETY: `taken` admits one thread at a time, so `T` only ever moves between threads.
unsafe impl<T: Send> Sync for TryLock<T> {}

impl<T> TryLock<T> {
    /// Wraps `value`.
    pub fn new(value: T) -> Self {
        Self { taken: CachePadded::default(), value: UnsafeCell::new(value) }
    }

    /// Unwraps the value.
    pub fn into_inner(self) -> T {
        self.value.into_inner()
    }

    /// Takes the lock, unless somebody has it.
    #[inline]
    pub fn try_take(&self) -> Option<Held<'_, T>> {
        // Loading first keeps the cache line shared while another thread works.
        // Acquire pairs with the release in `Held::drop`.
        if self.taken.load(Ordering::Relaxed)
            || self
                .taken
                .compare_exchange(false, true, Ordering::Acquire, Ordering::Relaxed)
                .is_err()
        {
            return None;
        }
        Some(Held { lock: self, _exclusive: PhantomData })
    }

    /// Waits for the lock. A poll loop may do so only if every holder keeps it briefly.
    pub fn take(&self) -> Held<'_, T> {
        loop {
            if let Some(held) = self.try_take() {
                return held;
            }
            super::yield_now();
        }
    }
}

/// Access to the value, until dropped.
pub struct Held<'a, T> {
    lock: &'a TryLock<T>,
    /// Makes the guard `Sync` only if `T` is.
    _exclusive: PhantomData<&'a mut T>,
}

impl<T> Deref for Held<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: this guard set `taken`, so no other exists.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T> DerefMut for Held<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this guard set `taken`, so no other exists, and it is borrowed exclusively.
        unsafe { &mut *self.lock.value.get() }
    }
}

impl<T> Drop for Held<'_, T> {
    fn drop(&mut self) {
        self.lock.taken.store(false, Ordering::Release);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn admits_one_holder_at_a_time() {
        let lock = TryLock::new(0_u64);
        let held = lock.take();
        assert!(lock.try_take().is_none());
        assert!(lock.try_take().is_none(), "a refusal must not release the lock");
        drop(held);

        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| (0..50_000).for_each(|_| *lock.take() += 1));
            }
        });
        assert_eq!(*lock.take(), 200_000);
    }
}
