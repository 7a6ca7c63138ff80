//! The state of each output of a forward, worked out as its workers do.

use std::time::Duration;

use super::outline::{Direction, Outline};
use super::snapshot::Output;
use crate::worker::outputs_in_use;

/// The outputs of `direction`, with the counts that `counted` has under their names. `links` says for how long each port
/// has had its link.
pub(super) fn describe(
    outline: &Outline,
    links: &[Option<Duration>],
    direction: &Direction,
    counted: &[Output],
) -> Vec<Output> {
    let Direction { outputs, shares } = direction;
    let up_for: Vec<_> = outputs.iter().map(|&port| links[port]).collect();
    let in_use: Vec<_> = outputs_in_use(shares, &up_for).collect();
    let needs_standby =
        shares.iter().zip(&in_use).any(|(share, in_use)| !share.is_standby && !in_use);
    let describe = |(nth, &port): (usize, &usize)| {
        let state = match shares.get(nth) {
            _ if up_for[nth].is_none() => "down",
            Some(_) if !in_use[nth] => "returning",
            Some(share) if share.is_standby && !needs_standby => "standby",
            _ => "active",
        };
        let port = outline.ports[port].name.clone();
        let counts = counted.iter().find(|output| output.port == port).cloned().unwrap_or_default();
        Output { port, state: state.to_owned(), ..counts }
    };
    outputs.iter().enumerate().map(describe).collect()
}
