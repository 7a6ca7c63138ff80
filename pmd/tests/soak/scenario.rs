//! A scenario for each driver: its two ports, and the faults that apply. Each runs in a process of its own.

use pollmode_testbed::host::{self, Requirement, run};
use pollmode_testbed::network::{
    bonds_over_veths, isolate, joined_taps, own_loopback, socket_name, veth,
};
use pollmode_testbed::{azure, guest, softnic, softvf};
use tempfile::TempDir;

use crate::disk::Disk;
use crate::fault::Fault::{
    self, BlockedLog, Device, EmptyPool, Flap, Flood, FullDisk, Kill, LargerMtu, Reconfigure,
    Reload, Rename, Replace, Reset, Restart, RestartUnderTraffic, Shrink, StoppedQueue,
};
use crate::link::End::{Receiver, Sender};
use crate::relay::Relay;

const COMMON: [Fault; 9] = [
    Flood,
    EmptyPool(Receiver),
    EmptyPool(Sender),
    StoppedQueue(Receiver),
    StoppedQueue(Sender),
    Restart(Receiver),
    Restart(Sender),
    Reconfigure,
    BlockedLog,
];
const REPLACEMENTS: [Fault; 2] = [Replace(Receiver), Replace(Sender)];
const FLAP_OF_SENDER: Fault = Flap(|state| drop(run(&format!("ip link set dev a {state}"))));

/// What to wait for before a port stops or a link goes down.
#[derive(Clone, Copy)]
pub enum Pause {
    No,
    /// Otherwise a pipe's writer would wait for this thread to read, and a card would lose the frames on its cable.
    UntilSent,
    /// QEMU's link can delay frames for any time, and a UD receiver learns of its losses only later.
    UntilReceived,
}

pub struct Scenario {
    /// The receiver, and then the sender unless that is the same.
    pub devices: Vec<String>,
    pub faults: Vec<Fault>,
    /// Whether the sender accounts for what it sends while the receiver is away.
    pub has_peers: bool,
    /// Whether both ends must have as many queues.
    pub has_equal_ends: bool,
    /// Whether the receiver keeps to one queue.
    pub has_one_rx_queue: bool,
    /// The most frames in flight, for a receiver that would lose more uncounted.
    pub window: Option<u64>,
    pub before_a_stop: Pause,
    pub longest: usize,
    /// The most bursts that one call of `send_traffic` sends.
    pub bursts: usize,
    pub relay: Option<Relay>,
    pub disk: Option<Disk>,
    #[expect(dead_code, reason = "it is only kept")]
    folder: Option<TempDir>,
}

impl Scenario {
    fn new<const N: usize>(devices: [String; N], faults: &[&[Fault]]) -> Self {
        let faults = [&COMMON[..], &faults.concat()].concat();
        Self {
            devices: devices.into(),
            faults,
            has_peers: false,
            has_equal_ends: false,
            has_one_rx_queue: false,
            window: None,
            before_a_stop: Pause::No,
            longest: 1514,
            bursts: 100,
            relay: None,
            disk: None,
            folder: None,
        }
    }

    pub fn ring() -> Requirement<Self> {
        host::alone()?;
        let devices = ["net_ring0,nodeaction=r:0:CREATE", "net_ring1,nodeaction=r:0:ATTACH"]
            .map(String::from);
        Ok(Self { has_equal_ends: true, ..Self::new(devices, &[&[RestartUnderTraffic]]) })
    }

    pub fn pipe() -> Requirement<Self> {
        host::program("mkfifo").and_then(|_| host::alone())?;
        let (folder, pipe) = path();
        run(&format!("mkfifo {pipe}"));
        let devices = [format!("net_pcap0,rx_pcap={pipe}"), format!("net_pcap1,tx_pcap={pipe}")];
        Ok(Self {
            before_a_stop: Pause::UntilSent,
            folder: Some(folder),
            ..Self::new(devices, &[])
        })
    }

    pub fn file(arguments: &str) -> Requirement<Self> {
        let disk = host::alone().and_then(|()| Disk::mount())?;
        let faults = [true, false].map(|is_emptied| FullDisk { is_emptied });
        let scenario = Self::new(disk.devices(arguments), &[&faults, &[RestartUnderTraffic]]);
        Ok(Self { disk: Some(disk), ..scenario })
    }

    pub fn veth(driver: &str, arguments: &str) -> Requirement<Self> {
        host::alone().and_then(|()| isolate())?;
        veth("a", "b");
        let devices =
            [format!("{driver}0,iface=b{arguments}"), format!("{driver}1,iface=a{arguments}")];
        // A veth refuses a jumbo MTU while it has an XDP program.
        let mtu = Vec::from_iter((driver != "net_af_xdp").then_some(LargerMtu));
        Ok(Self::new(devices, &[&REPLACEMENTS, &on_interfaces(), &mtu]))
    }

    pub fn bonds() -> Requirement<Self> {
        let [sender, receiver] = host::alone().and_then(|()| bonds_over_veths(2, "mode=2"))?;
        // The faults know the interfaces as `a` and `b`.
        for end in ["a", "b"] {
            run(&format!("ip link property add dev {end}0 altname {end}"));
        }
        Ok(Self::new([receiver, sender], &[&REPLACEMENTS, &[RestartUnderTraffic, LargerMtu]]))
    }

    pub fn taps() -> Requirement<Self> {
        host::alone().and_then(|()| isolate()).and_then(|()| joined_taps("a", "b"))?;
        Ok(Self::new(
            ["net_tap0,iface=b", "net_tap1,iface=a"].map(String::from),
            &[&REPLACEMENTS, &on_interfaces(), &[LargerMtu]],
        ))
    }

    pub fn memif(sender: &str, receiver: &str) -> Requirement<Self> {
        host::alone()?;
        let socket = socket_name();
        let devices = [
            format!("net_memif0,socket={socket},{receiver}"),
            format!("net_memif1,socket={socket},{sender}"),
        ];
        let client = if sender.contains("role=server") { Receiver } else { Sender };
        let faults = [Kill, RestartUnderTraffic, Shrink(client)];
        Ok(Self { has_peers: true, ..Self::new(devices, &[&REPLACEMENTS, &faults]) })
    }

    pub fn virtio(arguments: &str, is_to_back_end: bool) -> Requirement<Self> {
        host::alone()?;
        let (folder, path) = path();
        let (back, front) = (
            format!("net_vhost0,iface={path}"),
            format!("net_virtio_user0,path={path},{arguments}"),
        );
        let devices = if is_to_back_end { [back, front] } else { [front, back] };
        let front_end = if is_to_back_end { Sender } else { Receiver };
        Ok(Self {
            has_peers: true,
            folder: Some(folder),
            ..Self::new(devices, &[&REPLACEMENTS, &[Kill, RestartUnderTraffic, Shrink(front_end)]])
        })
    }

    fn in_guest([sender, receiver]: [String; 2]) -> Self {
        Self {
            bursts: 16,
            before_a_stop: Pause::UntilReceived,
            ..Self::new([receiver, sender], &[&REPLACEMENTS])
        }
    }

    pub fn virtio_cards() -> Requirement<Self> {
        guest::with_two_cards("disable-legacy=on,iommu_platform=on", "")?;
        Ok(Self::in_guest(
            [1, 0].map(|nth| format!("net_virtio_pci{nth},dev={}", guest::CARDS[nth])),
        ))
    }

    pub fn cards(kind: &str) -> Requirement<Self> {
        let devices = guest::cabled_cards(kind)?;
        // QEMU's igb drops a frame for a full queue, and counts it nowhere, if another queue has room. Those of a
        // physical function always do, so nothing may overrun a virtual one.
        let has_one_rx_queue = kind == "igb" && devices[1] != guest::FAR_END;
        let is_to_function = kind == "igbvf" && devices[1] != guest::FAR_END;
        let mut scenario = Self { has_one_rx_queue, ..Self::in_guest(devices) };
        if is_to_function {
            run("ip link set dev card0 vf 0 mac 02:bb:00:00:00:02");
            scenario.window = Some(48);
            scenario.faults.retain(|fault| !matches!(fault, EmptyPool(_)));
        }
        Ok(scenario)
    }

    pub fn iavf(series: &str) -> Requirement<Self> {
        softvf::cabled(series)?;
        let flap = Flap(|state| softvf::command(&format!("cut 1 {}", u8::from(state == "down"))));
        let resets = [Reset(Receiver, "reset 0 30"), Reset(Sender, "reset-unannounced 1 30")];
        let scenario = Self::new([0, 1].map(softvf::device), &[&REPLACEMENTS, &[flap], &resets]);
        Ok(Self { before_a_stop: Pause::UntilSent, ..scenario })
    }

    pub fn connectx(model: &str, datapath: &str) -> Requirement<Self> {
        softnic::cabled(model)?;
        let devices = [1, 0].map(|nth| format!("net_verbs{nth},dev=soft{nth},datapath={datapath}"));
        let device_faults =
            ["tx-fatal 0 0", "tx-error 0 0 4", "rx-error 1 0 1", "rx-fatal 1 0"].map(Device);
        Ok(Self {
            before_a_stop: Pause::UntilSent,
            ..Self::new(devices, &[&REPLACEMENTS, &device_faults, &[FLAP_OF_SENDER]])
        })
    }

    pub fn netvsc() -> Requirement<Self> {
        let faults = ["tx-fatal 1 0", "rx-fatal 0 0"].map(Device);
        let scenario = Self::new(azure::cards("mlx5")?, &[&REPLACEMENTS, &faults]);
        Ok(Self { before_a_stop: Pause::UntilSent, ..scenario })
    }

    pub fn mlx5_loop() -> Requirement<Self> {
        softnic::unplugged("mlx5")?;
        Ok(Self::new(
            ["net_mlx5_loop0,dev=soft0".to_owned()],
            &[&[Replace(Sender), Device("tx-fatal 0 0")]],
        ))
    }

    pub fn rdma(model: &str, transport: &str) -> Requirement<Self> {
        softnic::unplugged(model)?;
        let end = |role| {
            format!(
                "net_rdma_link_{role},dev=soft0,transport={transport},{role}={},secret=soak",
                own_loopback()
            )
        };
        let flap = Flap(|state| softnic::command(&format!("link-{state} 0")));
        // EFA has no link state.
        let flaps = Vec::from_iter((model != "efa").then_some(flap));
        let scenario = Self::new(
            ["listen", "connect"].map(end),
            &[&REPLACEMENTS, &flaps, &[Device("tx-fatal 0 0")]],
        );
        let scenario = Self { has_equal_ends: true, ..scenario };
        Ok(if transport == "ud" {
            Self { longest: 1024, before_a_stop: Pause::UntilReceived, ..scenario }
        } else {
            Self { has_peers: true, ..scenario }
        })
    }

    pub fn deployment() -> Requirement<Self> {
        host::alone()?;
        let socket = socket_name();
        let devices = [0, 1].map(|id| format!("net_memif{id},socket={socket},id={id}"));
        Ok(Self {
            relay: Some(Relay::new(&socket)),
            ..Self::new(
                devices,
                &[&REPLACEMENTS, &[Reload; 6], &[RestartUnderTraffic, Shrink(Sender)]],
            )
        })
    }
}

/// The faults that apply to the interfaces `a` and `b`.
fn on_interfaces() -> Vec<Fault> {
    let rename = |from, to| {
        let words = ["link", "set", "dev", from, "name", to];
        std::process::Command::new("ip").args(words).output().unwrap().status.success()
    };
    // Linux before 6.2 renames only an interface that is down.
    let renames = (rename("a", "c") && rename("c", "a")).then_some([Rename("a"), Rename("b")]);
    [Kill, FLAP_OF_SENDER, RestartUnderTraffic]
        .into_iter()
        .chain(renames.into_iter().flatten())
        .collect()
}

fn path() -> (TempDir, String) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("end").display().to_string();
    (folder, path)
}
