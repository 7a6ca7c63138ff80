//! The lock inside a queue handle, as it runs where there is no `membarrier`.

use pollmode_mbuf::sync::Biased;

use crate::{Places, explore, spawn};

#[test]
fn the_owner_and_a_visitor_never_meet() {
    explore(4, || {
        let cell = Biased::new(Places::new(1));
        let mut owner = cell.own().unwrap();
        let worker = spawn(move || {
            for _ in 0..2 {
                owner.enter(|queue| queue.touch(0));
            }
            owner
        });
        cell.visit(|queue| queue.touch(0));
        worker.join().unwrap();
    });
}
