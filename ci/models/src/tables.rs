//! Publishing to readers that never wait.

use loom::thread::{self, ThreadId};

use crate::table::Table;
use crate::{explore, spawn};

struct Version {
    number: u32,
    publisher: ThreadId,
}

impl Drop for Version {
    fn drop(&mut self) {
        assert!(
            std::thread::panicking() || thread::current().id() == self.publisher,
            "a reader freed it"
        );
    }
}

#[test]
fn a_reader_never_goes_back_or_frees_and_ends_with_the_newest() {
    explore(4, || {
        let version = |number| Version { number, publisher: thread::current().id() };
        let table = Table::new(version(0));
        let mut reader = table.clone();
        let worker = spawn(move || {
            let seen = [(); 2].map(|()| reader.get().number);
            assert!(seen.is_sorted());
            reader
        });
        (1..=2).for_each(|number| table.publish(version(number)));
        assert_eq!(worker.join().unwrap().get().number, 2);
    });
}
