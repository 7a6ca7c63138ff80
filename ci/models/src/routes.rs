//! Looking up routes while they change.

use std::net::IpAddr;

use pollmode_lookup::{IpNet, RouteTable};

use crate::{explore, spawn};

fn net(text: &str) -> IpNet {
    text.parse().unwrap()
}

/// What a reader finds for `address` twice, while `change` runs.
fn seen_during(table: &RouteTable, address: [u8; 4], change: impl FnOnce()) -> [Option<u32>; 2] {
    let (reader, address) = (table.clone(), IpAddr::from(address));
    let worker = spawn(move || [(); 2].map(|()| reader.find(address)));
    change();
    worker.join().unwrap()
}

#[test]
fn a_reader_sees_the_old_answer_or_the_new_as_nodes_are_linked() {
    explore(2, || {
        let table = RouteTable::new().unwrap();
        table.insert(net("10.0.0.0/8"), 1).unwrap();
        let seen = seen_during(&table, [10, 1, 2, 3], || drop(table.insert(net("10.1.2.0/24"), 2)));
        assert!(seen.is_sorted() && seen.iter().all(|hop| matches!(hop, Some(1 | 2))), "{seen:?}");
    });
}

#[test]
fn a_reader_never_gets_the_answer_of_a_node_that_was_used_again() {
    explore(2, || {
        // The model's first chunk has five nodes, so the last route below needs the one that was unlinked.
        let table = RouteTable::new().unwrap();
        for (prefix, hop) in
            [("10.0.0.0/8", 2), ("10.1.0.0/16", 1), ("11.1.1.1/32", 7), ("12.1.0.0/16", 7)]
        {
            table.insert(net(prefix), hop).unwrap();
        }
        let memory = table.memory();
        let seen = seen_during(&table, [10, 1, 2, 3], || {
            table.remove(net("10.1.0.0/16"));
            table.insert(net("13.1.0.0/16"), 7).unwrap();
        });
        assert!(seen.is_sorted() && seen.iter().all(|hop| matches!(hop, Some(1 | 2))), "{seen:?}");
        assert!(table.memory() < 2 * memory - 1024, "it grew instead");
    });
}
