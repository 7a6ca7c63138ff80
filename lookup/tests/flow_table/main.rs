//! The flow table, through its public interface.

mod capacity;
mod expiry;
mod model;

use std::time::Duration;

use pollmode_lookup::FlowTable;

const TIMEOUT: Duration = Duration::from_secs(10);
const START: Duration = Duration::ZERO;

/// A table that has held the keys from 0 to `capacity` since the start, each as its own value.
fn full(capacity: usize) -> FlowTable<usize, usize> {
    let mut table = FlowTable::new(capacity, TIMEOUT).unwrap();
    for key in 0..capacity {
        assert_eq!(table.insert(key, key, START), Ok(None), "key {key} of {capacity}");
    }
    table
}

/// Calls `expire` until that has certainly read the whole table.
fn expire_all<V>(table: &mut FlowTable<usize, V>, now: Duration) -> Vec<(usize, V)> {
    let calls = table.capacity() / 100 + 2;
    (0..calls).flat_map(|_| table.expire(now).collect::<Vec<_>>()).collect()
}
