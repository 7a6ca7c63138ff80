//! The conformance suite, on every driver that carries frames from one port to another.

use pollmode_testbed::conformance::{Ability, Rig};
use pollmode_testbed::host::{self, Requirement};
use pollmode_testbed::network::{bonds_over_veths, isolate, joined_taps, socket_name, veth};
use pollmode_testbed::{conformance, guest, softvf};

fn over_veth(device: &str, arguments: &str) -> Requirement<Rig> {
    isolate()?;
    veth("a", "b");
    Ok(Rig::new(&format!("{device}1,iface=a{arguments}"), &format!("{device}0,iface=b{arguments}")))
}

fn bonded(members: usize, mode: &str) -> Requirement<Rig> {
    let [sender, receiver] = bonds_over_veths(members, mode)?;
    Ok(Rig::new(&sender, &receiver))
}

fn through_pipe() -> Requirement<Rig> {
    host::program("mkfifo")?;
    let folder = tempfile::tempdir().unwrap();
    let pipe = folder.path().join("pipe").display().to_string();
    host::run(&format!("mkfifo {pipe}"));
    let rig = Rig::new(&format!("net_pcap1,tx_pcap={pipe}"), &format!("net_pcap0,rx_pcap={pipe}"));
    Ok(rig.keeping(folder))
}

fn through_taps() -> Requirement<Rig> {
    isolate().and_then(|()| joined_taps("a", "b"))?;
    Ok(Rig::new("net_tap1,iface=a", "net_tap0,iface=b"))
}

fn memif(sender: &str, receiver: &str) -> Rig {
    let socket = socket_name();
    Rig::new(
        &format!("net_memif1,socket={socket},{sender}"),
        &format!("net_memif0,socket={socket},{receiver}"),
    )
}

fn virtio_cards() -> Requirement<Rig> {
    guest::with_two_cards("disable-legacy=on,iommu_platform=on,packed=on", "")?;
    let [sender, receiver] =
        [0, 1].map(|nth| format!("net_virtio_pci{nth},dev={}", guest::CARDS[nth]));
    Ok(Rig::new(&sender, &receiver))
}

fn emulated_cards(kind: &str) -> Requirement<Rig> {
    let [sender, receiver] = guest::cabled_cards(kind)?;
    let rig = Rig::new(&sender, &receiver);
    Ok(match kind {
        // QEMU drops what a virtual function has no buffer for, and counts that nowhere.
        "igbvf" if sender == guest::FAR_END => {
            rig.without(Ability::Promiscuity).without(Ability::DropCounts)
        }
        // QEMU's igb sends whatever it is given, and queues what the other has no buffer for.
        "igb" | "igbvf" => rig.without(Ability::Overload),
        _ => rig,
    })
}

fn virtual_functions(commands: &str) -> Requirement<Rig> {
    softvf::cabled(commands).map(|()| Rig::new(&softvf::device(1), &softvf::device(0)))
}

fn kernel_cards() -> Requirement<Rig> {
    guest::with_kernel_cards()?;
    // The checks expect one order for all flows, which several queues lose.
    for card in ["card0", "card1"] {
        host::run(&format!("ethtool -L {card} combined 1"));
    }
    let rig = Rig::new(&guest::port_on_card(1), &guest::port_on_card(0));
    let [linux, card] =
        ["LINUX", "CARDS"].map(|name| std::env::var(format!("POLLMODE_GUEST_{name}")).unwrap());
    let lacking: &[_] = match (&*linux, &*card) {
        _ if !guest::port_on_card(0).starts_with("net_af_xdp") => &[],
        // QEMU's igb sends whatever it is given, and queues what the other has no buffer for.
        ("current", "igb") => &[Ability::Overload],
        ("debian", _) => &[Ability::JumboFrames],
        ("5.10", _) => &[Ability::JumboFrames, Ability::Isolation],
        _ => &[],
    };
    Ok(lacking.iter().copied().fold(rig, Rig::without))
}

/// A back end, and a front end with these arguments, as a sender and a receiver or the other way round.
fn virtio(arguments: &str, is_to_back_end: bool) -> Rig {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("socket").display().to_string();
    let (back, front) =
        (format!("net_vhost0,iface={path}"), format!("net_virtio_user0,path={path},{arguments}"));
    if is_to_back_end { Rig::new(&front, &back) } else { Rig::new(&back, &front) }.keeping(folder)
}

conformance!(
    ring,
    Requirement::Ok(Rig::new("net_ring1,nodeaction=r:0:ATTACH", "net_ring0,nodeaction=r:0:CREATE"))
);
conformance!(looped, Requirement::Ok(Rig::new("net_ring0", "net_ring0")));
conformance!(af_packet, over_veth("net_af_packet", ",qpairs=2"));
conformance!(netvsc_without_vf, over_veth("net_vdev_netvsc", ",force=1"));
conformance!(bond_active_backup, bonded(2, "mode=1"));
// The checks expect one order for all flows, which several active members lose.
conformance!(bond_lacp, bonded(1, "mode=4"));
conformance!(pcap_interface, over_veth("net_pcap", ""));
conformance!(pcap_file, through_pipe());
conformance!(af_xdp, over_veth("net_af_xdp", ""));
conformance!(af_xdp_generic, over_veth("net_af_xdp", ",mode=skb,shared_umem=1,busy_budget=64"));
conformance!(tap, through_taps());
conformance!(memif_to_server, Requirement::Ok(memif("role=client", "role=server")));
conformance!(memif_to_client, Requirement::Ok(memif("role=server", "role=client")));
conformance!(memif_from_zero_copy, Requirement::Ok(memif("zero-copy=yes", "role=server")));
conformance!(memif_to_zero_copy, Requirement::Ok(memif("role=server", "zero-copy=yes")));
conformance!(split_to_vhost, Requirement::Ok(virtio("in_order=0", true)));
conformance!(split_to_virtio_user, Requirement::Ok(virtio("", false)));
conformance!(packed_to_vhost, Requirement::Ok(virtio("packed_vq=1", true)));
conformance!(
    packed_to_virtio_user,
    Requirement::Ok(virtio("packed_vq=1,in_order=0,mrg_rxbuf=0", false))
);
conformance!(virtio_pci, virtio_cards(), in_turn);
conformance!(iavf_800, virtual_functions("ice"), in_turn);
conformance!(iavf_700, virtual_functions("i40e"), in_turn);
conformance!(
    iavf_untrusted,
    virtual_functions("trust 0 0").map(|rig| rig.without(Ability::Promiscuity)),
    in_turn
);
conformance!(igb, emulated_cards("igb"), in_turn);
conformance!(igbvf, emulated_cards("igbvf"), in_turn);
conformance!(vmxnet3, emulated_cards("vmxnet3"), in_turn);
conformance!(on_kernel_cards, kernel_cards(), in_turn);
