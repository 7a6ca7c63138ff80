//! Behind QEMU with `net_vhost`, and inside it with `net_virtio_pci`.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::os::unix::net::UnixStream;

use pollmode_testbed::frames::{mixed, noise, serial};
use pollmode_testbed::host::run;
use pollmode_testbed::network::isolate;
use pollmode_testbed::test_port::TestPort;
use pollmode_testbed::{TIMEOUT, eventually, guest, require};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::process::{Folder, POLLMODE, Running, TESTPMD};

/// `reach N` tells the test that the guest is at step N, and waits until the test resumes it.
const PREAMBLE: &str =
    "set -e; reach() { touch reached-$1; until [[ -e go-$1 ]]; do sleep 0.1; done; }\n";

/// QEMU outlives a launcher that is killed, so this asks it to end.
struct Guest<'a>(Option<Running>, &'a Folder);

impl<'a> Guest<'a> {
    fn start(folder: &'a Folder, mut launcher: std::process::Command, script: &str) -> Self {
        Self(Some(folder.spawn_command(launcher.arg(format!("{PREAMBLE}{script}")))), folder)
    }

    #[track_caller]
    fn until_it_reaches(&mut self, point: &str) {
        let running = self.0.as_mut().unwrap();
        eventually(point, || {
            assert!(!running.has_ended(), "{}{}", running.stdout(), running.stderr());
            self.1.path(&format!("reached-{point}")).exists()
        });
    }

    fn resume(&self, point: &str) {
        self.1.write(&format!("go-{point}"), "");
    }

    #[track_caller]
    fn until_it_prints(&self, text: &str, times: usize) {
        eventually(text, || self.0.as_ref().unwrap().stdout().matches(text).count() == times);
    }

    #[track_caller]
    fn finish(mut self, printed: &[&str]) {
        eventually("the guest ends", || self.0.as_mut().unwrap().has_ended());
        self.0.take().unwrap().wait().printed(printed);
    }
}

impl Drop for Guest<'_> {
    fn drop(&mut self) {
        if let Some(mut running) = self.0.take().filter(|_| std::thread::panicking()) {
            eprintln!("{}{}", running.stdout(), running.stderr());
            if !running.has_ended() {
                running.signal(Signal::TERM);
                running.wait();
            }
        }
    }
}

#[test]
fn linux_pings_and_copies_over_our_back_end_and_carries_on_when_that_is_killed() {
    const LEN: usize = 8 << 20;
    require!(isolate());
    let launcher = require!(guest::launcher(
        "-object memory-backend-memfd,id=ram,size=1536M,share=on -machine memory-backend=ram
         -chardev socket,id=c0,path=socket0,reconnect-ms=1000 -netdev vhost-user,id=n0,chardev=c0,queues=2
         -device virtio-net-pci,netdev=n0,mq=on,vectors=6,addr=0x10
         -chardev socket,id=c1,path=socket1,server=on -netdev vhost-user,id=n1,chardev=c1
         -device virtio-net-pci,netdev=n1,packed=on,disable-legacy=on,addr=0x11"
    ));
    let folder = Folder::new();
    folder.write("sent", noise(1, LEN));
    let listeners = [0, 1].map(|nth| {
        run(&format!("ip tuntap add name t{nth} mode tap multi_queue"));
        run(&format!("ip link set dev t{nth} up mtu 9000"));
        run(&format!("ip address add 10.0.{nth}.1/24 dev t{nth}"));
        TcpListener::bind(format!("10.0.{nth}.1:7")).unwrap()
    });
    // Its workers sleep, so every frame depends on a kick.
    let serve = |nth: usize, settings: &str| {
        folder.write(
            &format!("{nth}.toml"),
            format!(
                "ports.guest = {{ driver = 'vhost', iface = 'socket{nth}', require_sealed = true, {settings} }}
                 ports.host = {{ driver = 'tap', iface = 't{nth}' }}
                 forward = [{{ from = 'guest', to = 'host', bidirectional = true }}]
                 workers = {{ idle = 'sleep' }}"
            ),
        );
        folder
            .pollmode(&format!("run --instance guest{nth} {nth}.toml"))
            .until_it_prints("Forwarding")
    };
    let (mut split, packed) = (serve(0, "tso = true, queues = 2"), serve(1, "client = true"));
    let script = format!(
        "for nth in 0 1; do
             ip link set dev eth$nth up mtu 9000; ip address add 10.0.$nth.2/24 dev eth$nth
             ping -q -c 5 -i 0.05 -w 30 -s 8972 -M do 10.0.$nth.1
             ethtool -k eth$nth | grep -E '^(tx-checksumming|tcp-segmentation-offload)' | xargs echo eth$nth
             ethtool -l eth$nth | tail -n 1 | xargs echo eth$nth
             reach link$nth
             exec 3<>/dev/tcp/10.0.$nth.1/7; cat sent >&3; head -c {LEN} <&3 | cmp - sent
         done"
    );
    let mut guest = Guest::start(&folder, launcher, &script);
    for (nth, listener) in listeners.iter().enumerate() {
        guest.until_it_reaches(&format!("link{nth}"));
        guest.resume(&format!("link{nth}"));
        listener.set_nonblocking(true).unwrap();
        let mut accepted = None;
        eventually("the guest calls", || {
            accepted = listener.accept().ok();
            accepted.is_some()
        });
        let ((mut stream, _), mut received) = (accepted.unwrap(), vec![0; LEN]);
        stream
            .set_read_timeout(Some(TIMEOUT))
            .and(stream.set_write_timeout(Some(TIMEOUT)))
            .unwrap();
        for (part, piece) in received.chunks_mut(LEN / 4).enumerate() {
            stream.read_exact(piece).unwrap();
            if nth == 0 && part < 2 {
                drop(split);
                split = serve(0, "tso = true, queues = 2");
            }
        }
        assert!(received == noise(1, LEN));
        stream.write_all(&received).unwrap();
    }
    guest.finish(&[
        "eth0 tx-checksumming: on tcp-segmentation-offload: on",
        "eth0 Combined: 2",
        "eth1 tx-checksumming: on tcp-segmentation-offload: off",
    ]);
    for nth in [0, 1] {
        let stats = folder
            .pollmode(&format!("stats --json --instance guest{nth}"))
            .wait()
            .printed(&[])
            .stdout;
        let extra = &serde_json::from_str::<Value>(&stats).unwrap()["ports"][0]["extra"];
        assert!(
            extra["peer_faults"] == 0 && (extra["rx_offloaded_packets"] == 0) == (nth == 1),
            "{stats}"
        );
    }
    drop((split, packed));
}

/// The guest's script waits for a carrier and pings from both its CPUs, so that each queue is used.
#[test]
fn linux_carries_on_through_restarts_of_either_side_and_is_told_when_it_must_reset() {
    require!(isolate());
    let card = |nth: usize, is_packed: &str| {
        format!(
            "-chardev socket,id=c{nth},path=socket{nth},reconnect-ms=1000 -netdev vhost-user,id=n{nth},chardev=c{nth},queues=2
             -device virtio-net-pci,netdev=n{nth},mq=on,vectors=6,disable-legacy=on,packed={is_packed},addr=0x1{nth}"
        )
    };
    let options = format!(
        "-object memory-backend-memfd,id=ram,size=1536M,share=on -machine memory-backend=ram {} {}",
        card(0, "off"),
        card(1, "on")
    );
    let (launcher, folder) = (|| guest::launcher(&options), Folder::new());
    let (first, second) = (require!(launcher()), require!(launcher()));
    for nth in 0..2 {
        run(&format!("ip tuntap add name t{nth} mode tap multi_queue"));
        run(&format!("ip link set dev t{nth} up"));
        run(&format!("ip address add 10.0.{nth}.1/24 dev t{nth}"));
    }
    folder.write(
        "main.toml",
        "ports.split = { driver = 'vhost', iface = 'socket0', queues = 2 }
         ports.packed = { driver = 'vhost', iface = 'socket1', queues = 2 }
         ports.t0 = { driver = 'tap', iface = 't0' }
         ports.t1 = { driver = 'tap', iface = 't1' }
         forward = [{ from = 'split', to = 't0', bidirectional = true }, { from = 'packed', to = 't1', bidirectional = true }]
         workers = { idle = 'sleep' }",
    );
    let serve = || folder.pollmode("run main.toml").until_it_prints("Forwarding");
    let functions = r"
        name() { ls /sys/bus/pci/devices/0000:00:1$1.0/virtio*/net; }
        carrier() { cat /sys/class/net/$(name $1)/carrier; }
        set_up() { ip address add 10.0.$1.2/24 dev $(name $1); ip link set dev $(name $1) up; }
        reset() { for step in unbind bind; do echo 0000:00:1$1.0 >/sys/bus/pci/drivers/virtio-pci/$step; done; set_up $1; }
        crosses() {
            until ping -q -c 1 -W 1 10.0.$1.1 >/dev/null; do :; done
            for cpu in 0 1; do taskset -c $cpu ping -q -f -c 300 -w 60 10.0.$1.1 | grep -q ' 300 received'; done
        }
        for nth in 0 1; do set_up $nth; crosses $nth; done
    ";
    let expect_use_of_all_queues = || {
        let stats = folder.stats();
        for (port, datapath) in stats["ports"].as_array().unwrap().iter().zip(["split", "packed"]) {
            assert!(port["datapath"].as_str().unwrap().starts_with(datapath), "{port}");
            let has_carried = |queue: &Value| queue["packets"].as_u64() >= Some(300);
            assert!(port["rx_queues"].as_array().unwrap().iter().all(has_carried), "{port}");
        }
    };

    let mut back_end = serve();
    let script = format!(
        "{functions} for nth in 0 1; do reset $nth; crosses $nth; done; reach served
         crosses 0; until [[ $(carrier 1) == 0 ]]; do sleep 0.1; done; reach told
         reset 1; crosses 1; reach healed"
    );
    let mut guest = Guest::start(&folder, first, &script);
    guest.until_it_reaches("served");
    expect_use_of_all_queues();
    assert!(!back_end.stderr().contains("reset the card"), "{}", back_end.stderr());
    drop(back_end);
    back_end = serve().until_it_logs("reset the card");
    guest.resume("served");
    guest.until_it_reaches("told");
    assert_eq!(folder.stats()["ports"][1]["link_up"], false);
    guest.resume("told");
    guest.until_it_reaches("healed");
    expect_use_of_all_queues();
    guest.resume("healed");
    guest.finish(&[]);

    let faults = || [0, 1].map(|nth| folder.stats()["ports"][nth]["extra"]["peer_faults"].as_u64());
    let before = faults();
    Guest::start(&folder, second, functions).finish(&[]);
    assert_eq!((faults(), before[0]), (before, Some(0)));
    back_end.terminate();
}

/// What QEMU answers to `command`.
fn ask_qemu(folder: &Folder, command: &Value) -> Value {
    let mut monitor = UnixStream::connect(folder.path("monitor")).unwrap();
    writeln!(monitor, "{}{command}", json!({ "execute": "qmp_capabilities" })).unwrap();
    let replies = BufReader::new(monitor)
        .lines()
        .map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap());
    replies.filter(|reply| reply.get("return").or(reply.get("error")).is_some()).nth(1).unwrap()["return"].clone()
}

#[test]
fn testpmd_forwards_over_vfio_once_the_card_is_bound_as_the_doctor_says() {
    require!(isolate());
    let launcher = require!(guest::launcher(
        "-netdev tap,id=n,ifname=t,queues=2,script=no,downscript=no -qmp unix:monitor,server=on,wait=off
         -device virtio-net-pci,id=card,netdev=n,mq=on,vectors=6,disable-legacy=on,iommu_platform=on,addr=0x10"
    ));
    let folder = Folder::new();
    run("ip tuntap add name t mode tap multi_queue");
    run("ip link set dev t up mtu 9000");
    folder.write("card.toml", "ports.card = { pci = '00:10.0' }\nforward = [{ from = 'card', to = 'card' }]\nworkers = { idle = 'sleep' }");
    let script = format!(
        r#"{TESTPMD} -a 00:10.0 2>&1 && exit 1
        ip link set dev eth0 up; {POLLMODE} doctor | grep -A1 'is using it'
        ip link set dev eth0 down; sudo() {{ "$@"; }}; pollmode() {{ {POLLMODE} "$@"; }}
        eval "$({POLLMODE} doctor | sed -n 's/.*to hand it over: //p')"
        {POLLMODE} doctor | grep 'can be used with'
        {{
            reach forwarding; echo stop; echo 'show port stats 0'
            echo 'set promisc 0 off'; echo 'mac_addr set 0 02:00:00:00:00:77'; echo 'mcast_addr add 0 01:00:5e:00:00:09'
            reach filtering; echo quit
        }} | {TESTPMD} -a 00:10.0 -- -i -a --rxq=2 --txq=2 --max-pkt-len=9018 2>&1
        POLLMODE_RUNTIME_DIR=/run/card {POLLMODE} run card.toml & reach deployed; kill $!; wait $!"#
    );
    let mut guest = Guest::start(&folder, launcher, &script);
    let filter = || ask_qemu(&folder, &json!({ "execute": "query-rx-filter" }))[0].clone();

    guest.until_it_reaches("forwarding");
    guest.until_it_prints("nb forwarding cores", 1);
    let (mut port, frames) = (TestPort::new("net_af_packet,iface=t"), mixed(2000, 9014));
    for sent in frames.chunks(10) {
        port.send(0, sent);
        // The host spreads flows over the two queues.
        let mut arrived = port.receive(sent.len());
        arrived.sort_by_key(|frame| serial(frame));
        assert!(arrived == sent);
    }
    assert_eq!(filter()["promiscuous"], true);
    guest.resume("forwarding");

    guest.until_it_reaches("filtering");
    eventually("the card has the filter", || {
        let filter = filter();
        (&filter["promiscuous"], &filter["main-mac"], &filter["multicast-table"])
            == (&json!(false), &json!("02:00:00:00:00:77"), &json!(["01:00:5e:00:00:09"]))
    });
    for (is_up, events) in [(false, 1), (true, 2)] {
        ask_qemu(
            &folder,
            &json!({ "execute": "set_link", "arguments": { "name": "card", "up": is_up } }),
        );
        guest.until_it_prints("link state change event", events);
    }
    guest.resume("filtering");

    // Its worker sleeps, so every frame depends on an interrupt.
    guest.until_it_reaches("deployed");
    guest.until_it_prints("\nForwarding", 1);
    port.expect_echo(&mixed(50, 1514), 1);
    guest.resume("deployed");
    guest.finish(&[
        "not to vfio-pci, and the host uses it as `eth0`",
        "RX-packets: 2000",
        "Queue= 1",
    ]);
}

#[test]
fn a_card_is_handed_over_only_when_the_host_can_spare_it_and_comes_back() {
    require!(guest::with_two_idle("igb"));
    let (folder, [first, second]) = (Folder::new(), guest::CARDS);
    let devices = |arguments: &str| folder.pollmode(&format!("devices {arguments}")).wait();
    let row = |address: &str| {
        let listing = devices("").printed(&["OPEN WITH"]).stdout;
        let row = listing.lines().find(|line| line.contains(address)).unwrap();
        row.split_whitespace().collect::<Vec<_>>().join(" ")
    };
    assert!(row(first).starts_with("0000:00:08.0 igb card0 "), "{}", row(first));
    assert!(row(first).ends_with(" - --vdev net_af_xdp0,iface=card0"), "{}", row(first));
    folder.run(&format!("-a {first}")).failed(1, &["pollmode devices bind 0000:00:08.0"]);
    devices("bind v0").failed(2, &["no network card"]);

    for (make, undo, says) in [
        ("link set dev card0 up", "link set dev card0 down", "card0 is up"),
        (
            "address add 198.51.100.1/24 dev card0",
            "address flush dev card0",
            "has the address 198.51.100.1",
        ),
        ("link add link card0 name on0 type macvlan", "link delete on0", "on0 is on top of card0"),
    ] {
        run(&format!("ip {make}"));
        assert!(row(first).contains(says), "{}", row(first));
        devices("bind card0").failed(1, &[says, "--force"]);
        run(&format!("ip {undo}"));
    }
    devices("bind 00:08.0").printed(&["vfio-pci", "-a 0000:00:08.0"]);
    run("ip link set dev card1 up");
    devices("bind --force card1").printed(&["-a 0000:00:0a.0"]);

    // The second start finds cards that were left running.
    let start = || folder.spawn("-- -i").until_it_prints("testpmd> ").until_it_logs(second);
    let mut testpmd = start();
    testpmd.ask("start tx_first");
    devices(&format!("unbind {first}")).failed(1, &["is open", "fuser /dev/vfio/"]);
    folder.run("").failed(2, &["skipping 0000:00:08.0 (net_igb): it is in use", "no ports"]);
    drop(testpmd);
    let mut testpmd = start();
    testpmd.ask("start tx_first");
    eventually("frames go round", || !testpmd.ask("show port stats 0").contains("RX-packets: 0 "));
    testpmd.interrupt();

    devices(&format!("unbind {first}")).printed(&["igb", "--vdev net_af_xdp0,iface="]);
}
