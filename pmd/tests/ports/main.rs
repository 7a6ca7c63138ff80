//! What is particular to `net_af_xdp`, `net_tap`, `net_memif` and the two ends of vhost-user.

mod af_xdp;
mod af_xdp_isolation;
mod bonding;
mod bonding_lacp;
mod cards;
mod children;
mod iavf;
mod interfaces;
mod memif;
mod memif_mock;
mod memif_peer;
mod negotiation;
mod pcap;
mod pcap_loops;
mod restarts;
mod tap;
mod tunnels;
mod vfio;
mod virtio;

#[track_caller]
fn assert_says(text: &str, parts: &[&str]) {
    assert!(parts.iter().all(|part| text.contains(part)), "{parts:?}: {text}");
}
