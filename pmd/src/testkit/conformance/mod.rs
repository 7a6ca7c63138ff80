//! The checks that every driver must pass, for a driver of your own too.
//!
//! Describe two devices that are connected to each other in a [`Rig`], and
//! [`conformance_tests!`](super::conformance_tests) makes a test of each check. The suite checks that
//! no queue allocates, so the test program must install [`CountingAllocator`].
//!
//! ```
//! use pollmode::testkit::conformance::{self, CountingAllocator, Rig};
//!
//! #[global_allocator]
//! static ALLOCATOR: CountingAllocator = CountingAllocator;
//!
//! fn rig() -> Rig {
//!     // A driver of your own is added by `.with_driver(MyDriver)`.
//!     Rig::new("net_ring1,nodeaction=r:0:ATTACH", "net_ring0,nodeaction=r:0:CREATE")
//! }
//!
//! pollmode::testkit::conformance_tests!(ring, rig());
//!
//! fn main() {
//!     // Each check is also a function.
//!     conformance::offloads_are_honoured(&rig());
//! }
//! ```
//!
//! Without the allocator, a check fails and says so:
//!
//! ```should_panic
//! # use pollmode::testkit::conformance::{self, Rig};
//! let rig = Rig::new("net_ring1,nodeaction=r:0:ATTACH", "net_ring0,nodeaction=r:0:CREATE");
//! conformance::offloads_are_honoured(&rig);
//! ```

// The hidden items are shared with pollmode's own tests, and are not part of the API.
#[doc(hidden)]
pub mod allocations;
mod checks;
mod diagnosis;
#[doc(hidden)]
pub mod frames;
mod process;
mod rig;
mod wire;

use std::time::{Duration, Instant};

pub use allocations::CountingAllocator;
pub use checks::*;
#[doc(hidden)]
pub use process::{ALONE, ResourceUsage, is_alone_or_rerun};
pub use rig::{Ability, Rig};
#[doc(hidden)]
pub use wire::Wire;

/// Long enough for a loaded machine. It only turns a hang into a failure; no test depends on speed.
#[doc(hidden)]
pub const TIMEOUT: Duration = Duration::from_mins(2);

/// Repeats `condition` until it holds.
#[doc(hidden)]
#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < TIMEOUT, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_micros(200));
    }
}

/// Makes the module `$name`, with a test for each check of the [conformance suite](crate::testkit::conformance).
///
/// Each test evaluates `$rig` for its [`Rig`](crate::testkit::conformance::Rig), and may `return` there to skip.
/// With a third argument, `in_turn`, one test runs all the checks. That suits devices that cannot be opened
/// by several tests at once, or that are slow to set up.
#[doc(hidden)]
#[macro_export]
macro_rules! __conformance_tests {
    ($name:ident, $rig:expr) => {
        $crate::testkit::conformance_tests!($name, $rig, each);
    };
    ($name:ident, $rig:expr, $manner:ident) => {
        #[cfg(test)]
        mod $name {
            use super::*;

            $crate::testkit::conformance_tests!(@checks $manner $rig);
        }
    };
    (@checks $manner:ident $rig:expr) => {
        $crate::testkit::conformance_tests! { @$manner $rig;
            frames_arrive_byte_exact_up_to_the_mtu,
            any_burst_size_works_and_a_lone_packet_leaves_at_once,
            long_frames_are_chained,
            buffers_of_any_pool_can_be_sent,
            an_unsendable_frame_costs_only_itself,
            a_full_ring_leaves_the_tail_with_the_caller,
            an_empty_pool_is_counted_and_survived,
            traffic_resumes_after_each_restart,
            stopping_loses_nothing_uncounted,
            rss_puts_each_flow_where_its_hash_says,
            the_filter_can_change_under_traffic,
            rules_drop_steer_and_count,
            offloads_are_honoured,
            clearing_makes_everything_read_zero,
            a_sleeping_receiver_wakes_for_traffic
        }
    };
    (@list $rig:expr; $($check:ident),*) => {
        /// Every check with its name. The last one must have the process to itself.
        pub const CHECKS: &[(&str, fn(&Rig))] =
            &[$((stringify!($check), $check),)* ("nothing_leaks", nothing_leaks)];
    };
    (@each $rig:expr; $($check:ident),*) => {
        $(
            #[test]
            fn $check() {
                $crate::testkit::conformance::$check(&$rig);
            }
        )*

        #[test]
        fn nothing_leaks() {
            if $crate::testkit::conformance::is_alone_or_rerun() {
                $crate::testkit::conformance::nothing_leaks(&$rig);
            }
        }
    };
    (@in_turn $rig:expr; $($check:ident),*) => {
        #[test]
        fn passes_every_check() {
            if $crate::testkit::conformance::is_alone_or_rerun() {
                let rig = $rig;
                $($crate::testkit::conformance::$check(&rig);)*
                $crate::testkit::conformance::nothing_leaks(&rig);
            }
        }
    };
}

__conformance_tests!(@checks list ());
