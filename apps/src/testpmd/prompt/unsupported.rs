//! DPDK's commands that pollmode lacks, so that each can be refused by name.

/// The first words of each command. `*` is any one word.
const PREFIXES: &str = "\
    add port, bpf-load, bpf-unload, clear vf, create port, ddp, \
    del port, device detach, disable port, dump, dump_devargs, dump_log_types, dump_mempool, dump_memzone, \
    dump_physmem, dump_ring, dump_socket_mem, dump_struct_sizes, enable port, flow actions_template, \
    flow configure, flow dump, flow indirect_action, flow info, flow pattern_template, flow pull, flow push, \
    flow queue, flow template_table, flow tunnel, mac_addr add port, mcast_addr flush, port cleanup, \
    port config * dcb, port config * loopback, port config * speed, port config * udp_tunnel_port, \
    port config all drop-en, port config all max-lro-pkt-size, port config all rxfreet, port config all txfreet, \
    port config all txrst, quit_secondary, read rxd, read txd, rx_vlan set, \
    set default, set fwd ieee1588, set fwd noisy, set fwd recycle_mbufs, set fwd shared-rxq, set fwd tm, set gro, \
    set gso, set l2_decap, set l2_encap, set link-down, set link-up, set log, set mplsogre_encap, \
    set mplsoudp_encap, set nvgre, set pfc_ctrl, set port, set rxhdrs, set rxoffs, set stat_qmap, set txsplit, \
    set txtimes, set vf, show config rxoffs, show config txtimes, show device, show port * eeprom, \
    show port * module_eeprom, show port * ptypes, show port cap, show port dcb_tc, show port meter, \
    show port tm, show vf, sleep, tx_vlan set pvid, vlan set stripq";

/// The name of the command that `line` is, if it is one of those.
pub fn name_of(line: &str) -> Option<String> {
    PREFIXES.split(", ").find_map(|prefix| {
        let mut words = line.split_whitespace();
        let begins = prefix
            .split(' ')
            .all(|wanted| words.next().is_some_and(|word| wanted == "*" || wanted == word));
        begins.then(|| prefix.replace('*', "..."))
    })
}

#[test]
fn the_manual_lists_exactly_these() {
    let names: Vec<_> = PREFIXES.split(", ").map(|prefix| format!("`{prefix}`")).collect();
    let manual = include_str!("../../../../docs/testpmd.md");
    assert!(manual.contains(&format!("| Commands | {} |", names.join(", "))));
}
