//! Numbered frames through every driver that carries any, while faults are injected. `ci/soak` runs this.

mod blocked_log;
mod checker;
mod child_sender;
mod disk;
mod fault;
mod footprint;
mod link;
mod relay;
mod scenario;
mod shrinking_peer;

use std::io::Write;
use std::time::{Duration, Instant};

use footprint::Footprint;
use link::Link;
use pollmode_testbed::host::{Requirement, ResourceUsage};
use pollmode_testbed::require;
use scenario::Scenario;

macro_rules! soak {
    ($($name:ident: $scenario:expr;)*) => {$(
        #[test]
        fn $name() {
            soak(stringify!($name), || $scenario);
        }
    )*};
}

soak! {
    soak_ring: Scenario::ring();
    soak_pcap_pipe: Scenario::pipe();
    soak_pcap_file: Scenario::file("");
    soak_pcap_buffered_file: Scenario::file(",buffer_mib=1");
    soak_pcap_interface: Scenario::veth("net_pcap", "");
    soak_af_packet: Scenario::veth("net_af_packet", ",qpairs=2");
    soak_af_xdp: Scenario::veth("net_af_xdp", "");
    soak_bond: Scenario::bonds();
    soak_tap: Scenario::taps();
    soak_memif: Scenario::memif("role=client", "role=server");
    soak_memif_zero_copy: Scenario::memif("role=server", "zero-copy=yes");
    soak_vhost: Scenario::virtio("", true);
    soak_virtio_user: Scenario::virtio("packed_vq=1", false);
    soak_virtio_pci: Scenario::virtio_cards();
    soak_igb: Scenario::cards("igb");
    soak_igbvf: Scenario::cards("igbvf");
    soak_vmxnet3: Scenario::cards("vmxnet3");
    soak_iavf_700: Scenario::iavf("i40e");
    soak_iavf_800: Scenario::iavf("ice");
    soak_mlx4: Scenario::connectx("mlx4", "verbs");
    soak_mlx4_direct: Scenario::connectx("mlx4", "direct");
    soak_mlx5: Scenario::connectx("mlx5", "verbs");
    soak_mlx5_direct: Scenario::connectx("mlx5", "direct");
    soak_mlx5_multi_packet: Scenario::connectx("mlx5", "direct").inspect(|_| pollmode_testbed::softnic::command("connectx-6dx"));
    soak_mlx5_loop: Scenario::mlx5_loop();
    soak_netvsc: Scenario::netvsc();
    soak_netvsc_without_vf: Scenario::veth("net_vdev_netvsc", ",force=1");
    soak_rdma_rc: Scenario::rdma("mlx5", "rc");
    soak_rdma_ud: Scenario::rdma("mlx5", "ud");
    soak_rdma_srd: Scenario::rdma("efa", "srd");
    soak_deployment: Scenario::deployment();
}

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

fn soak(name: &str, scenario: impl FnOnce() -> Requirement<Scenario>) {
    child_sender::run_if_child();
    let scenario = require!(scenario());
    blocked_log::install();
    let (seed, start) = (setting("POLLMODE_SEED", 1), Instant::now());
    let duration = Duration::from_secs(setting("POLLMODE_SOAK_SECONDS", 0));
    let mut link = Link::new(scenario, seed);

    // Take the baseline after one round, when everything that is allocated on first use exists.
    let mut faults = fault::round(&mut link);
    let first = Footprint::of(&link);
    loop {
        faults += fault::round(&mut link);
        if start.elapsed() >= duration {
            break;
        }
    }
    let growth = Footprint::of(&link).check_against(&first);
    let ledger = link.finish();
    assert_eq!(ResourceUsage::now().mappings(), 0, "a pool or a ring is still mapped");
    let line = format!(
        "{name}, seed {seed}, {:.0?}: {faults} faults; {ledger}; {growth}\n",
        start.elapsed()
    );
    std::io::stderr().write_all(line.as_bytes()).unwrap();
}
