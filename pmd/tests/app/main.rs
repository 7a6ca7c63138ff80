//! Apps, on the bench and as services.

mod bench;
mod blocked_log;
mod counters;
mod driver_panics;
mod fragments;
mod handoff;
mod host;
mod lifetimes;
mod limits;
mod service;
mod supervisor;
mod tunnels;
mod waiting;

use pollmode::App;

/// An app with two ports that are connected, and no stage.
fn connected(devices: [&str; 2]) -> App {
    let mut app = App::new();
    let [left, right] = devices.map(|device| app.port(device).unwrap());
    app.connect(left, right);
    app
}

/// Fails unless every packet of every stage is accounted for.
#[track_caller]
fn assert_balanced(stats: &pollmode::service::snapshot::Snapshot) {
    for stage in &stats.forwards {
        assert_eq!(
            stage.received + stage.generated,
            stage.sent + stage.dropped + stage.consumed,
            "{stage:?}"
        );
    }
    let by_ports: u64 = stats.ports.iter().map(|port| port.tx.packets + port.tx.dropped).sum();
    assert_eq!(
        by_ports,
        stats.forwards.iter().map(|stage| stage.sent + stage.dropped).sum::<u64>()
    );
}
