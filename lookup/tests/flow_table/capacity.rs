//! Full tables, and tables that cannot be made.

use std::time::{Duration, Instant};

use pollmode_lookup::{FlowTable, FlowTableFull};

use crate::{START, TIMEOUT, full};

#[test]
fn every_capacity_is_reached_and_not_passed() {
    for capacity in (1..300).chain([1000, 4096, 30_000, 300_000]) {
        let mut table = full(capacity);
        assert_eq!(table.insert(capacity, 0, START), Err(FlowTableFull));
        assert_eq!(table.len(), capacity);
        assert!((0..capacity).all(|key| table.peek(&key, START) == Some(&key)));
        assert_eq!(table.insert(0, 7, START), Ok(Some(0)));
    }
}

#[test]
fn a_full_table_says_so_and_makes_no_value() {
    let mut table = full(3);
    let mut found = table.lookup([9, 1], START);
    let full = found.get_or_insert_with(0, || unreachable!("there is no room")).unwrap_err();
    assert_eq!(<&str>::from(full), "table_full");
    assert!(full.to_string().contains("larger capacity"));
    assert_eq!(found.remove(1), Some(1));
    assert_eq!(found.get_or_insert(0, 5), Ok(&mut 5));
}

#[test]
fn churn_never_wears_a_full_table_out() {
    let mut table = full(20_000);
    let memory = table.memory();
    for key in 0..1_000_000 {
        assert_eq!(table.remove(&key, START), Some(key));
        assert_eq!(table.insert(key + 20_000, key + 20_000, START), Ok(None));
    }
    assert_eq!(table.memory(), memory);
}

#[test]
fn a_table_that_cannot_be_made_is_refused_at_once_with_the_remedy() {
    let error = |capacity, timeout| {
        FlowTable::<u32, [u8; 1 << 16]>::new(capacity, timeout).unwrap_err().to_string()
    };
    let start = Instant::now();
    for capacity in [0, (1 << 30) + 1, usize::MAX] {
        let expected = format!("a capacity of {capacity}; give one from 1 to 1073741824");
        assert!(error(capacity, TIMEOUT).ends_with(&expected));
    }
    assert!(error(1, Duration::ZERO).contains("give a longer one"));
    let shortage = error(1 << 30, TIMEOUT);
    assert!(shortage.contains("1073741824 flows") && shortage.ends_with("a smaller capacity"));
    assert!(start.elapsed() < Duration::from_secs(5));
}
