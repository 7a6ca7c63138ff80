//! Timeouts, and the work that they cost.

use std::rc::Rc;
use std::time::Duration;

use pollmode_lookup::{FlowTable, FlowTableFull};

use crate::{START, TIMEOUT, expire_all, full};

#[test]
fn a_flow_is_gone_at_its_timeout_unless_it_was_refreshed() {
    let (mut table, almost) = (full(2), TIMEOUT.saturating_sub(Duration::from_nanos(1)));
    let mut found = table.lookup([0, 1], almost);
    assert_eq!(found.peek(0), Some(&0));
    assert_eq!(found.get_mut(1), Some(&mut 1));
    assert_eq!([0, 1].map(|key| table.peek(&key, TIMEOUT)), [None, Some(&1)]);
    assert_eq!(expire_all(&mut table, TIMEOUT), [(0, 0)]);
}

#[test]
fn a_table_full_of_expired_flows_takes_as_many_new_ones_unswept() {
    let mut table = full(50_000);
    for round in 1..4 {
        let (now, first) = (TIMEOUT * round, 50_000 * round as usize);
        assert!((first..first + 50_000).all(|key| table.insert(key, key, now) == Ok(None)));
        assert_eq!(table.insert(0, 0, now), Err(FlowTableFull));
    }
}

#[test]
fn a_sweep_that_only_keeps_pace_with_new_flows_leaves_room_for_each() {
    let mut table = full(50_000);
    for key in 50_000..100_000 {
        table.expire(TIMEOUT).next();
        assert_eq!(table.insert(key, key, TIMEOUT), Ok(None), "key {key}");
    }
}

#[test]
fn one_expired_flow_among_many_gives_way() {
    let mut table = full(50_000);
    table.lookup([777], START).expire_after(0, TIMEOUT / 2);
    assert_eq!(table.insert(50_000, 0, TIMEOUT / 4), Err(FlowTableFull));
    assert_eq!(table.insert(50_000, 0, TIMEOUT / 2), Ok(None));
    assert_eq!(expire_all(&mut table, TIMEOUT / 2), [(777, 777)]);
}

#[test]
fn insertions_go_on_searching_where_the_last_gave_up() {
    let mut table = full(50_000);
    (1..50_000).for_each(|key| assert!(table.get_mut(&key, TIMEOUT / 2).is_some()));
    assert!((0..110).any(|_| table.insert(50_000, 0, TIMEOUT).is_ok()));
    assert_eq!(expire_all(&mut table, TIMEOUT), [(0, 0)]);
}

#[test]
fn a_call_takes_a_bounded_number_and_all_are_taken_in_the_end() {
    let mut table = full(50_000);
    let first = table.expire(TIMEOUT).count();
    assert!((100..=128).contains(&first), "{first}");
    assert_eq!(first + expire_all(&mut table, TIMEOUT).len(), 50_000);
    assert!(table.is_empty());
}

#[test]
fn the_longest_timeout_never_ends() {
    let mut table = FlowTable::new(1, Duration::MAX).unwrap();
    table.insert(1, 2, TIMEOUT).unwrap();
    assert_eq!(table.expire(Duration::MAX).count(), 0);
    assert_eq!(table.peek(&1, Duration::MAX), Some(&2));
}

#[test]
fn evicted_values_are_kept_up_to_a_limit_and_all_are_dropped() {
    let (mut table, value) = (FlowTable::new(10, TIMEOUT).unwrap(), Rc::new(()));
    for key in 0..2000 {
        table.insert(key, value.clone(), TIMEOUT * key).unwrap();
    }
    assert_eq!(Rc::strong_count(&value), 1 + 10 + 1024);
    table.clear();
    assert_eq!(Rc::strong_count(&value), 1);
    table.insert(0, value.clone(), START).unwrap();
    drop(table);
    assert_eq!(Rc::strong_count(&value), 1);
}
