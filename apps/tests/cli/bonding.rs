//! Bonds on testpmd's command line and at its prompt, which number ports as DPDK does.

use pollmode_testbed::frames::sequence;

use crate::process::Folder;

const MEMBERS: &str = "--vdev net_pcap0,tx_pcap=a.pcap --vdev net_pcap1,tx_pcap=b.pcap";
const INPUT: &str = "--vdev net_pcap2,rx_pcap=in.pcap";

#[test]
fn a_bond_takes_the_devices_that_it_names_and_a_dumped_file_does_the_same() {
    let frames = sequence(100, 60);
    for members in ["member=net_pcap0,member=net_pcap1", "slave=0,slave=1"] {
        let folder = Folder::with_input(&frames);
        let line = format!(
            "--no-pci {MEMBERS} {INPUT} --vdev net_bonding0,mode=0,{members},socket_id=0 -- --portmask=0xc --exit-on-eof"
        );
        let are_dealt = || {
            let [a, b] = ["a.pcap", "b.pcap"].map(|name| folder.frames(name));
            folder.write("a.pcap", "");
            a.iter().eq(frames.iter().step_by(2)) && b.iter().eq(frames.iter().skip(1).step_by(2))
        };
        folder.run(&line).printed(&["Forward statistics for port 3"]);
        assert!(are_dealt());
        folder.write("main.toml", folder.run(&format!("{line} --dump-config")).stdout);
        folder.pollmode("run main.toml").wait().printed(&[]);
        assert!(are_dealt());
    }
}

const NULLS: &str = "--no-pci --vdev net_null0 --vdev net_null1 --vdev net_null2";
const MAKE: &str = "port stop all
    create bonding device 2 0
    add bonding member 0 3
    add bonding member 1 3
    set bonding balance_xmit_policy 3 l34
    set bonding primary 1 3
    port start 3
    show bonding config 3
";

#[test]
fn the_prompt_makes_and_changes_a_bond() {
    let script = format!(
        "{MAKE}show port stats 0
        set bonding mode 1 3
        set bonding mac_addr 3 02:00:00:00:00:09
        show bonding config 3
        show port summary 3
        remove bonding member 1 3
        port start all
        start
        stop
        show bonding config 2
        port stop all
        port close 3
        port attach net_null7
        quit\n"
    );
    let ended = Folder::new().run_with_input(&format!("{NULLS} -- -i"), script);
    let (mut rest, all) = (&ended.stdout[..], &ended.stdout);
    for part in [
        "Created new bonding device net_bonding_testpmd_0 on (port 3).",
        "Please remove port 0 from bonding device.",
        "Bonding mode: ACTIVE_BACKUP(1)",
        "Current Primary: [1]",
        "Member 0: standby",
        "02:00:00:00:00:09",
        "Forward statistics for port 1",
        "Failed to get bonding mode for port = 2",
        "Port 0 is attached. Now total ports is 3",
    ] {
        rest = rest.split_once(part).unwrap_or_else(|| panic!("no {part:?} in {all}")).1;
    }
}

#[test]
fn the_configuration_has_dpdks_lines() {
    let ours = Folder::new().run_with_input(&format!("{NULLS} -- -i"), MAKE).stdout;
    // DPDK 26.07's, from `dump_basic` in its bonding driver.
    let expected = "  - Dev basic:\n\tBonding mode: BALANCE(2)\n\tBalance Xmit Policy: BALANCE_XMIT_POLICY_LAYER34\n\
        \tMembers (2): [0 1]\n\tActive Members (2): [0 1]\n\tUser Defined Primary: [1]\n\tCurrent Primary: [1]\n";
    assert!(ours.contains(expected), "{ours}");
}

#[test]
fn flows_whose_addresses_and_ports_rise_together_are_balanced() {
    let folder = Folder::new();
    let bond = "net_bonding0,mode=2,xmit_policy=l34,member=net_pcap0(tx_pcap=a.pcap),member=net_pcap1(tx_pcap=b.pcap)";
    for flows in [64, 1000] {
        folder
            .pollmode(&format!("gen --tx {bond} --count {flows} --flows {flows}"))
            .wait()
            .printed(&[]);
        assert!(folder.frames("a.pcap").len().abs_diff(flows / 2) <= flows / 8);
    }
}
