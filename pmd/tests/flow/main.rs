//! Flow rules: their words, their limits, and their effect in software and in the model's devices.

#[cfg(feature = "verbs")]
mod card;
mod changes;
mod fragments;
mod grammar;
mod naive;
mod ports;
mod properties;
mod rewrites;
mod tunnels;

use pollmode_testbed::conformance::Rig;
use pollmode_testbed::host::Requirement;

/// Two ring ports, or the software device as `mlx4`, `mlx5` or with `direct` rings.
fn rig(kind: &str) -> Requirement<Rig> {
    if kind == "ring" {
        return Ok(Rig::new("net_ring1,nodeaction=r:0:ATTACH", "net_ring0,nodeaction=r:0:CREATE"));
    }
    let (model, arguments) =
        if kind == "direct" { ("mlx5", "") } else { (kind, ",datapath=verbs") };
    pollmode_testbed::softnic::cabled(model)?;
    Ok(Rig::new(
        &format!("net_verbs1,dev=soft1{arguments}"),
        &format!("net_verbs0,dev=soft0{arguments}"),
    ))
}

/// Makes a module for `$test`, with a test on each kind of rig.
macro_rules! on_each_rig {
    ($test:ident) => {
        crate::on_each_rig!($test: ring, #[cfg(feature = "verbs")] mlx4, #[cfg(feature = "verbs")] mlx5, #[cfg(feature = "verbs")] direct);
    };
    ($test:ident: $($(#[$only:meta])* $kind:ident),*) => {
        mod $test {$(
            $(#[$only])*
            #[test]
            fn $kind() {
                super::$test(&pollmode_testbed::require!(crate::rig(stringify!($kind))), stringify!($kind));
            }
        )*}
    };
}
use on_each_rig;
