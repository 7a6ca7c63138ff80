//! Every number and list among each driver's arguments, and each driver with a port's extreme settings.

use pollmode::driver::{ArgKind, Drivers};
use pollmode_testbed::frames::sequence;
use pollmode_testbed::network::{isolate, veth};
use pollmode_testbed::{require, softnic};

use super::{LONGEST_ARGUMENT, attempt, can_cap, for_each_in_parallel, repeated, words};
use crate::process::Folder;

const PORT_SETTINGS: [&str; 7] = [
    "--rxd=1 --txd=1 --burst=512 --mbcache=0",
    "--rxd=65536 --mbuf-size=256",
    "--txd=65536 --mbuf-size=256",
    "--max-pkt-len=64",
    "--max-pkt-len=65535 --rxd=16 --txd=16",
    "--rxq=512 --txq=512 --rxd=65536 --txd=65536",
    "--rxq=512 --txq=512 --rxd=65536 --txd=65536 --max-pkt-len=65535 --total-num-mbufs=60000",
];

/// The arguments with which a device works here, and the peer that it needs.
fn working(driver: &str) -> (&'static str, &'static str) {
    match driver {
        "af_packet" | "af_xdp" => (",iface=near", ""),
        "vdev_netvsc" => (",iface=near,force=1", ""),
        "bonding" => (",member=net_null1,member=net_af_packet1(iface=near)", ""),
        "pcap" => (",rx_pcap=in.pcap,tx_pcap=out.pcap", ""),
        "memif" => (",socket=link", "--vdev net_memif1,socket=link,role=server"),
        "vhost" => (",iface=link", "--vdev net_virtio_user1,path=link"),
        "virtio_user" => (",path=link,server=1", "--vdev net_vhost1,iface=link,client=1"),
        "verbs" | "mlx5_loop" => (",dev=soft0", ""),
        "rdma_link" => (",dev=soft0,listen=127.0.0.1:7000,secret=s3cret", ""),
        // No host has this one, so only the plan is made.
        "virtio_pci" | "iavf" | "igb" | "vmxnet3" => (",dev=ffff:ff:1f.7", ""),
        _ => ("", ""),
    }
}

#[test]
fn every_driver_works_or_refuses_at_both_ends() {
    require!(can_cap().and(isolate()));
    let drivers = Drivers::default();
    for_each_in_parallel(drivers.iter().collect(), |driver| {
        let (name, (given, peer)) = (driver.name(), working(driver.name()));
        let is_rdma = given.contains("soft0");
        if is_rdma && !cfg!(feature = "verbs") {
            return;
        }
        isolate().unwrap();
        veth("near", "far");
        let folder = Folder::with_input(&sequence(10, 60));
        let launcher = if is_rdma {
            format!("{} --model mlx5 --wire near --", softnic::RUN)
        } else {
            String::new()
        };
        let run = |arguments: &str, flags: &str| {
            let duration = if peer.is_empty() { "5ms" } else { "200ms" };
            let line = format!(
                "testpmd --vdev net_{name}0{given}{arguments} {peer} -- --duration {duration} --disable-link-check {flags}"
            );
            attempt(&folder, &launcher, &words(&line), &line)
        };
        let usual = run("", "");
        assert!(usual.status != 2, "teach `working` about {name}: {}", usual.stderr);
        // The software RDMA device takes many seconds over hundreds of queues.
        let queues = if is_rdma { 8 } else { 512 };
        run("", &format!("--rxq={queues} --txq={queues} --rxd=1 --txd=1 --burst=1"));
        PORT_SETTINGS.iter().for_each(|flags| drop(run("", flags)));
        for arg in driver.arguments() {
            if let ArgKind::Number(least, most) = arg.kind {
                let flags = if arg.counts_queues {
                    "--rxq=16 --txq=16 --rxd=1 --txd=1 --burst=1"
                } else {
                    ""
                };
                let with = |number: i64| run(&format!(",{}={number}", arg.name), flags);
                for beyond in [i64::from(least) - 1, i64::from(most) + 1] {
                    with(beyond).failed(2, &[arg.name, &format!("{least} to {most}")]);
                }
                with(least.into());
                with(most.into());
            } else if arg.repeats {
                let value = if arg.kind == ArgKind::InputFile { "in.pcap" } else { "near" };
                let many = repeated(&format!("{}={value}", arg.name), LONGEST_ARGUMENT);
                run(&format!(",{many}"), "");
            }
        }
    });
}

#[test]
fn the_most_ports_work_and_one_more_is_refused() {
    require!(can_cap());
    let run = |count: usize| {
        let devices =
            (0..count).map(|nth| format!("--vdev=net_null{nth} ")).collect::<Vec<_>>().concat();
        let line = format!("testpmd {devices} -- --duration 5ms --burst 1 --total-num-mbufs 4096");
        attempt(&Folder::new(), "", &words(&line), &line)
    };
    run(pollmode::limits::MAX_PORTS).succeeded();
    run(pollmode::limits::MAX_PORTS + 1).failed(2, &["1024"]);
}
