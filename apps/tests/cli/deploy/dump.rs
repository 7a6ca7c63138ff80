//! `testpmd --dump-config`.

use pollmode_testbed::frames::sequence;

use crate::process::{FILE_TO_FILE, Folder, POLLMODE};

#[test]
fn the_dumped_file_does_what_the_command_line_does() {
    let split = "--vdev net_pcap0,rx_pcap=in.pcap,tx_pcap=out.pcap,tx_pcap=${x}.pcap";
    for (devices, flags) in [
        (
            FILE_TO_FILE,
            "--forward-mode=mac --eth-peer=0,02:00:00:00:00:77 --burst=7 --mbuf-size=1024 --rxd=64",
        ),
        (
            FILE_TO_FILE,
            "--forward-mode=5tswap --tx-first --txpkts=100 --tx-udp=7,8 --total-num-mbufs=4096",
        ),
        (split, "--rxq=2 --txq=2 --rss-udp --nb-cores=2"),
        (split, "--rxq=2 --txq=2"),
        (split, "--rxq=2 --txq=2 --rss-symmetric"),
        (&format!("--vdev net_null0 {FILE_TO_FILE}"), "--portlist=1 --forward-mode=mac"),
        (
            "--no-huge --vdev net_pcap0,rx_pcap=in.pcap --vdev net_pcap1,tx_pcap=out.pcap,snaplen=0x50,keep_time",
            "--forward-mode=macswap",
        ),
    ] {
        let folder = Folder::with_input(&sequence(1000, 1200));
        let dumped = folder
            .run(&format!("{devices} -- --exit-on-eof {flags} --dump-config"))
            .printed(&["[[forward]]"]);
        assert!(!folder.path("out.pcap").exists());
        folder.forward(devices, flags);
        let expected = folder.frames("out.pcap");
        std::fs::remove_file(folder.path("out.pcap")).unwrap();

        std::fs::create_dir(folder.path("elsewhere")).unwrap();
        folder.write("elsewhere/main.toml", &dumped.stdout);
        folder.pollmode("run elsewhere/main.toml").wait().printed(&[]);
        assert!(!expected.is_empty() && folder.frames("out.pcap") == expected, "{}", dumped.stdout);
    }
}

#[test]
fn a_port_that_takes_some_of_a_cards_queues_does_not_come_to_take_all() {
    let dumped = |arguments: &str| {
        let command = format!("--vdev net_af_xdp0,iface=x{arguments} -- --dump-config");
        Folder::new().run(&command).printed(&["af_xdp"]).stdout
    };
    assert!(dumped(",queue_count=1").contains("start_queue = 0"));
    assert!(!dumped("").contains("start_queue"));
}

#[test]
fn every_mode_and_topology_dumps_to_a_valid_file_without_its_secret() {
    let folder = Folder::new();
    let devices = "--vdev net_null0,no-rx --vdev net_af_packet0,iface=x,qpairs=2 --vdev net_rdma_link0,dev=x,connect=127.0.0.1:9,secret=hunter2";
    for flags in [
        "",
        "--forward-mode=txonly",
        "--forward-mode=rxonly --rxq=3",
        "--forward-mode=flowgen",
        "--forward-mode=icmpecho --rxq=2 --txq=2",
        "--port-topology=chained --duration=1s",
        "--portmask=6",
    ] {
        let dumped = folder
            .run(&format!("{devices} -- {flags} --dump-config"))
            .printed(&["${POLLMODE_SECRET}"]);
        assert!(!format!("{dumped:?}").contains("hunter2"));
        folder.write("main.toml", &dumped.stdout);
        folder
            .spawn_program("env", &format!("POLLMODE_SECRET=s {POLLMODE} check main.toml"))
            .wait()
            .printed(&["worker 0"]);
    }
}

#[test]
fn a_secrets_file_is_dumped_by_its_path() {
    let folder = Folder::new();
    folder.write("key", "hunter2\n");
    let dumped =
        folder.run("--vdev net_memif0,secret_file=key -- --dump-config").printed(&[]).stdout;
    assert!(!dumped.contains("hunter2"), "{dumped}");
    std::fs::create_dir(folder.path("elsewhere")).unwrap();
    folder.write("elsewhere/main.toml", dumped);
    folder.pollmode("check elsewhere/main.toml").wait().printed(&["secret=…"]);
}
