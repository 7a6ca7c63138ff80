//! RDMA endpoints and `net_rdma_link`. The same tests run on Linux's Soft-RoCE, in the guest, and on the
//! software device, so that the one keeps the other honest. EFA exists only as a model.

mod bed;
mod datagram;
mod examples;
mod handshake;
mod healing;
mod link;
mod reliable;
mod spy;

/// Makes a module for each bed, with a test for each function.
macro_rules! on_beds {
    ($($bed:ident),*: $tests:tt) => { $(crate::on_beds!(@one $bed $tests);)* };
    (@one $bed:ident [$($test:ident),* $(,)?]) => {
        mod $bed {$(
            #[test]
            fn $test() {
                super::$test(pollmode_testbed::require!(crate::bed::Bed::enter(stringify!($bed))));
            }
        )*}
    };
}
use on_beds;
