//! pollmode's hand-offs between threads, as they are, run by loom in every order that the memory model allows.
#![cfg(all(test, pollmode_loom))]

mod biased;
mod pool;
mod ring;
mod routes;
mod rss;
mod shared_txq;
mod tables;
mod waking;

// Building all of `pollmode` for these two would take minutes.
#[expect(dead_code, reason = "only some of it is modelled")]
#[path = "../../../pmd/src/base/notify.rs"]
mod notify;
#[path = "../../../pmd/src/base/table.rs"]
mod table;

use std::sync::Arc;

use loom::cell::UnsafeCell;
use pollmode_mbuf::{Backing, Burst, Caches, Hugepages, Pool, PoolConfig};

/// Tries every order in which threads are interrupted at most this often.
fn explore(interruptions: usize, model: fn()) {
    let mut builder = loom::model::Builder::new();
    (builder.preemption_bound, builder.max_branches) = (Some(interruptions), 100_000);
    // The stack of loom's own first thread is too small for a burst.
    builder.check(move || spawn(model).join().unwrap());
}

fn spawn<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> loom::thread::JoinHandle<T> {
    loom::thread::Builder::new().stack_size(1 << 17).spawn(work).unwrap()
}

/// Stands for plain memory, which loom cannot watch. The model fails if two touches are not ordered.
#[derive(Clone)]
struct Places(Arc<Vec<Place>>);

#[derive(Default)]
struct Place(UnsafeCell<()>);

#[expect(unsafe_code, reason = "loom's cell is not `Sync`")]
// SAFETY: it holds nothing.
unsafe impl Sync for Place {}

impl Places {
    fn new(count: usize) -> Self {
        Self(Arc::new((0..count).map(|_| Place::default()).collect()))
    }

    fn touch(&self, index: u64) {
        self.0[index as usize].0.with_mut(|_| ());
    }
}

fn small_pool(count: u32, backing: Backing) -> Pool {
    let mut config = PoolConfig::new(count);
    (config.buffer_size, config.headroom) = (64, 0);
    (config.placement.hugepages, config.placement.backing) = (Hugepages::Never, backing);
    Pool::new(config).unwrap()
}

/// Packets whose user words count from 0.
fn numbered(pool: &Pool, count: usize) -> Burst {
    let mut burst = Burst::new(count);
    assert_eq!(Caches::default().of(pool).alloc_burst(&mut burst, 60), count);
    burst.iter_mut().zip(0..).for_each(|(packet, serial)| packet.set_user(serial));
    burst
}
