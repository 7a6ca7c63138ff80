//! The conformance suite, on every driver that carries frames from one port to another.

use pollmode_testbed::conformance;
use pollmode_testbed::conformance::Rig;
use pollmode_testbed::host::{self, Requirement};
use pollmode_testbed::network::{isolate, veth};

fn over_veth(device: &str, arguments: &str) -> Requirement<Rig> {
    isolate()?;
    veth("a", "b");
    Ok(Rig::new(&format!("{device}1,iface=a{arguments}"), &format!("{device}0,iface=b{arguments}")))
}

fn through_pipe() -> Requirement<Rig> {
    host::program("mkfifo")?;
    let folder = tempfile::tempdir().unwrap();
    let pipe = folder.path().join("pipe").display().to_string();
    host::run(&format!("mkfifo {pipe}"));
    Ok(Rig {
        folder: Some(folder),
        ..Rig::new(&format!("net_pcap1,tx_pcap={pipe}"), &format!("net_pcap0,rx_pcap={pipe}"))
    })
}

conformance!(
    ring,
    Requirement::Ok(Rig::new("net_ring1,nodeaction=r:0:ATTACH", "net_ring0,nodeaction=r:0:CREATE"))
);
conformance!(af_packet, over_veth("net_af_packet", ",qpairs=2"));
conformance!(pcap_interface, over_veth("net_pcap", ""));
conformance!(pcap_file, through_pipe());
