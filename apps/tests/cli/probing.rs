//! testpmd with no device named, on a PCI bus that has only the model's functions.

use pollmode_testbed::{require, softvf};

use crate::process::{Ended, Folder, POLLMODE, TESTPMD};

const FOLDER: &str = "/sys/bus/pci/devices/0000:18:01";

/// Runs a shell script where functions 0 and 1 are cabled together, and 2 is beside 0.
fn on_bus(script: &str) -> Ended {
    let mut command = std::process::Command::new(softvf::RUN);
    command.args("--wire a --wire b --wire a -- bash -c".split(' ')).arg(script);
    Folder::new().spawn_command(&mut command).close_stdin().wait()
}

fn opened(script: &str, flags: &str) -> (Vec<String>, String) {
    let ended =
        on_bus(&format!("{script} {TESTPMD} --no-huge {flags} -- --dump-config")).printed(&[]);
    let addresses = ended.stdout.split("0000:18:01.").skip(1).map(|rest| rest[..1].to_owned());
    let mut functions: Vec<_> = addresses.collect();
    functions.dedup();
    (functions, ended.stderr)
}

#[test]
fn the_cards_on_vfio_are_listed_and_opened_less_the_blocked_ones() {
    require!(softvf::cable());
    let ended = on_bus(&format!("{TESTPMD} --no-huge -b 18:01.2 -- --tx-first --duration=1s 2>&1"))
        .printed(&[]);
    let place =
        |text: &str| ended.stdout.find(text).unwrap_or_else(|| panic!("{text}: {}", ended.stdout));
    assert!(place("found 0000:18:01.0 (net_iavf)") < place("found 0000:18:01.1"));
    assert!(
        place("found 0000:18:01.1") < place("Port 0")
            && !ended.stdout.contains("found 0000:18:01.2")
    );
    assert!(ended.last("RX-packets:") > 64);
    on_bus(&format!("{TESTPMD} -b 18:01")).failed(2, &["-b", "not a PCI address"]);
}

#[test]
fn no_card_is_opened_that_is_the_kernels_or_in_use_or_unknown() {
    require!(softvf::cable());
    assert_eq!(opened("", "").0, ["0", "1", "2"]);
    let kernels =
        format!("ln -sfn ../../drivers/iavf {FOLDER}.1/driver; echo 0x10ed >{FOLDER}.2/device;");
    assert_eq!(opened(&kernels, "").0, ["0"]);
    let unprotected = format!(
        "echo vfio-noiommu >{FOLDER}.0/iommu_group/name; ln -sfn ../../../groups/9 {FOLDER}.1/iommu_group;"
    );
    let (functions, log) = opened(&unprotected, "");
    assert_eq!(functions, ["2"]);
    assert!(
        log.contains("-a 0000:18:01.0,noiommu=1") && log.contains("cannot open /dev/vfio/9"),
        "{log}"
    );
}

#[test]
fn nothing_is_probed_once_a_device_is_named_or_by_another_command() {
    require!(softvf::cable());
    assert_eq!(opened("", "-a 18:01.1").0, ["1"]);
    assert!(opened("", "--vdev net_null0").0.is_empty());
    on_bus(&format!("{TESTPMD} --no-pci")).failed(2, &["no ports"]);
    on_bus(&format!("rm -r {FOLDER}.*; {TESTPMD}"))
        .failed(2, &["no ports", "--vdev net_null0", "pollmode devices bind"]);
    on_bus(&format!("{POLLMODE} gen")).failed(2, &["required"]);
    on_bus(&format!("{POLLMODE} devices")).printed(&["vfio-pci", "-a 0000:18:01.2"]);
}

#[test]
fn a_card_takes_the_mtu_that_a_generator_needs() {
    require!(softvf::cable());
    on_bus(&format!("{POLLMODE} gen --tx 18:01.0 --count 100 --size 9018"))
        .printed(&["Sent 100 frames"]);
}
