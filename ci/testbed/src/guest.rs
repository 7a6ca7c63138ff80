//! Running a test in the QEMU guest, which has Linux's own Soft-RoCE, and an IOMMU.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use crate::host::{self, Requirement, Unmet};

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../guest");

/// A command that runs its arguments in a guest with these further QEMU options.
pub fn launcher(options: &str) -> Requirement<Command> {
    host::program("rdma")?;
    let prepared = Command::new(format!("{FOLDER}/prepare")).output().unwrap();
    if !prepared.status.success() {
        return Err(
            format!("the guest ({})", String::from_utf8_lossy(&prepared.stderr).trim()).into()
        );
    }
    let mut launcher = Command::new(format!("{FOLDER}/run"));
    launcher.env("POLLMODE_GUEST_QEMU", options.replace('\n', " "));
    Ok(launcher)
}

/// Runs the test in the guest, where `rxe0` is on the interface `v0`.
///
/// The tests of one program share a guest, and take turns in it.
pub fn shared() -> Requirement {
    static SHARED: Mutex<Option<Shared>> = Mutex::new(None);

    if std::env::var_os("POLLMODE_GUEST").is_some() {
        return Ok(());
    }
    let mut turn = SHARED.lock().unwrap_or_else(PoisonError::into_inner);
    // A failing test ends its guest, since it may have left a link down.
    let mut guest = turn.take().map_or_else(Shared::boot, Ok)?;
    guest.run_this_test();
    *turn = Some(guest);
    Err(Unmet::PassedElsewhere)
}

/// A guest that lasts until this is dropped, or the process ends.
struct Shared {
    server: Child,
    folder: PathBuf,
    jobs: usize,
}

impl Shared {
    fn boot() -> Requirement<Self> {
        launcher("")?;
        let folder = tempfile::tempdir().unwrap().keep();
        let mut serve = Command::new(format!("{FOLDER}/serve"));
        serve
            .current_dir(&folder)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        Ok(Self { server: serve.spawn().unwrap(), folder, jobs: 0 })
    }

    fn run_this_test(&mut self) {
        let (folder, job) = (&self.folder, self.jobs);
        let file = |kind: &str| folder.join(format!("{job}.{kind}"));
        let read = |kind| fs::read_to_string(file(kind)).unwrap_or_default();
        self.jobs += 1;
        fs::write(file("draft"), host::script_to_run_again()).unwrap();
        fs::rename(file("draft"), file("job")).unwrap();
        while read("status").is_empty() {
            let has_ended = self.server.try_wait().unwrap().is_some();
            assert!(
                !has_ended,
                "the guest has ended: {:?}",
                fs::read_to_string(folder.join("guest.log"))
            );
            std::thread::sleep(Duration::from_millis(20));
        }
        host::expect_pass(read("status").trim() == "0", &read("out"), &read("err"));
    }
}

/// Runs the test in a guest of its own, with these variables for `ci/guest/run`.
fn dedicated(variables: &[(&str, &str)]) -> Requirement {
    if std::env::var_os("POLLMODE_GUEST").is_some() {
        return Ok(());
    }
    let mut launcher = launcher("")?;
    launcher.envs(variables.iter().map(|(name, value)| (format!("POLLMODE_GUEST_{name}"), value)));
    // A test that never ends would take its captured output with it.
    launcher.env("RUST_TEST_NOCAPTURE", "1");
    host::run_again_under(launcher);
    Err(Unmet::PassedElsewhere)
}

/// The addresses of the cards that [`with_two_cards`] has.
pub const CARDS: [&str; 2] = ["0000:00:08.0", "0000:00:0a.0"];

/// Runs the test in a guest with two virtio cards that are cabled to each other and bound to vfio-pci.
pub fn with_two_cards(properties: &str, kernel_options: &str) -> Requirement {
    with_two_of(&format!("virtio-net-pci,{properties}"), kernel_options)
}

/// Likewise with two of any QEMU `device`.
pub fn with_two_of(device: &str, kernel_options: &str) -> Requirement {
    dedicated(&[("CARDS", device), ("KERNEL", kernel_options)])?;
    if kernel_options.contains("intel_iommu=off") {
        fs::write("/sys/module/vfio/parameters/enable_unsafe_noiommu_mode", "1").unwrap();
    }
    CARDS.into_iter().for_each(bind_to_vfio);
    Ok(())
}

/// Runs the test in a guest where Linux has two of a QEMU `device`, as `card0` and `card1`, and both are down.
pub fn with_two_idle(device: &str) -> Requirement {
    dedicated(&[("CARDS", device)])
}

/// The device on Linux's end of such a cable.
pub const FAR_END: &str = "net_af_packet1,iface=card1";

/// Runs the test in a guest where Linux has an `igb` or a `vmxnet3` up as `card1`, and returns the device at the other end
/// of its cable. That is the same kind of card, or for `igbvf` a trusted virtual function of `card0`.
pub fn with_linux_at_far_end(kind: &str) -> Requirement<String> {
    let card = kind.trim_end_matches("vf");
    // With a second CPU, QEMU can abort as it maps or unmaps a function's registers.
    dedicated(&[("CARDS", card), ("KERNEL", "nr_cpus=1")])?;
    let bring_up = |name: &str| {
        fs::write(format!("/proc/sys/net/ipv6/conf/{name}/disable_ipv6"), "1").unwrap();
        if card == "igb" {
            // Several queues would reorder frames of different flows.
            host::run(&format!("ethtool -L {name} combined 1"));
        } else {
            // QEMU would strip an 802.1ad tag too, which Linux would put back as 802.1Q.
            host::run(&format!("ethtool -K {name} rxvlan off"));
            // A whole burst arrives before Linux can run, and at this MTU a frame takes three descriptors.
            host::run(&format!("ethtool -G {name} rx 4096"));
        }
        host::run(&format!("ip link set dev {name} up mtu 9000"));
        crate::network::wait_until_up(name);
    };
    bring_up("card1");
    let mut address = CARDS[0].to_owned();
    if kind == "igbvf" {
        fs::write("/sys/class/net/card0/device/sriov_numvfs", "1").unwrap();
        bring_up("card0");
        host::run("ip link set dev card0 vf 0 spoofchk off trust on");
        let function = fs::read_link("/sys/class/net/card0/device/virtfn0").unwrap();
        address = function.file_name().unwrap().display().to_string();
    }
    bind_to_vfio(&address);
    Ok(format!("net_{card}_0,dev={address}"))
}

/// A sender and a receiver in a guest: our driver for a `kind` of card at both ends, or Linux's at the end that
/// `POLLMODE_LINUX_END` names. A virtual function always faces Linux, by default as the receiver.
pub fn cabled_cards(kind: &str) -> Requirement<[String; 2]> {
    let linux_end =
        std::env::var("POLLMODE_LINUX_END").ok().or((kind == "igbvf").then(|| "sender".into()));
    Ok(match linux_end.as_deref() {
        None => with_two_of(kind, "")
            .map(|()| [1, 0].map(|nth| format!("net_{kind}_{nth},dev={}", CARDS[nth])))?,
        Some("sender") => [FAR_END.to_owned(), with_linux_at_far_end(kind)?],
        Some("receiver") => [with_linux_at_far_end(kind)?, FAR_END.to_owned()],
        Some(other) => panic!("POLLMODE_LINUX_END is `sender` or `receiver`, not `{other}`"),
    })
}

/// Runs the test in a guest where Linux drives two cards, `card0` and `card1`, that are cabled to each other and up.
///
/// They are virtio-net, under a current kernel, unless `POLLMODE_GUEST_CARDS` and `POLLMODE_GUEST_LINUX` say otherwise.
pub fn with_kernel_cards() -> Requirement {
    let chosen =
        |name, usual: &str| std::env::var(format!("POLLMODE_GUEST_{name}")).unwrap_or(usual.into());
    let card = chosen("CARDS", "virtio-net-pci,disable-legacy=on,iommu_platform=on");
    dedicated(&[("CARDS", &card), ("LINUX", &chosen("LINUX", "current"))])?;
    for card in ["card0", "card1"] {
        fs::write(format!("/proc/sys/net/ipv6/conf/{card}/disable_ipv6"), "1").unwrap();
        host::run(&format!("ip link set dev {card} up"));
    }
    ["card0", "card1"].into_iter().for_each(crate::network::wait_until_up);
    Ok(())
}

/// Whether such a guest has the kernel whose drivers do zero-copy `AF_XDP`.
pub fn has_current_kernel() -> bool {
    std::env::var("POLLMODE_GUEST_LINUX").is_ok_and(|linux| linux == "current")
}

/// A device on such a card: `net_af_xdp`, unless `POLLMODE_CARD_DRIVER` names another.
pub fn port_on_card(nth: usize) -> String {
    let driver = std::env::var("POLLMODE_CARD_DRIVER").unwrap_or("af_xdp".into());
    format!("net_{driver}{nth},iface=card{nth}")
}

/// From inside such a guest, gives `card` its carrier or takes that away. It then neither sends nor receives.
pub fn set_link(card: &str, is_up: bool) {
    let mut monitor = fs::File::options().read(true).write(true).open("/dev/monitor").unwrap();
    let arguments = format!(r#"{{"name": "{card}", "up": {is_up}}}"#);
    let id = format!("{:?}", std::time::SystemTime::now());
    writeln!(monitor, r#"{{"execute": "qmp_capabilities"}} {{"execute": "set_link", "arguments": {arguments}, "id": "{id}"}}"#).unwrap();
    let answer =
        BufReader::new(monitor).lines().map(Result::unwrap).find(|line| line.contains(&id));
    assert!(answer.as_ref().unwrap().contains("return"), "{answer:?}");
}

/// A process of the test's own in a guest with these QEMU options, where the device at `address` is bound to vfio-pci.
pub fn with_vfio_device(options: &str, address: &str) -> Requirement {
    dedicated(&[("QEMU", &options.replace('\n', " "))]).map(|()| bind_to_vfio(address))
}

fn bind_to_vfio(address: &str) {
    fs::write(format!("/sys/bus/pci/devices/{address}/driver_override"), "vfio-pci").unwrap();
    let unbind = format!("/sys/bus/pci/devices/{address}/driver/unbind");
    if fs::exists(&unbind).unwrap() {
        fs::write(unbind, address).unwrap();
    }
    fs::write("/sys/bus/pci/drivers_probe", address).unwrap();
}
