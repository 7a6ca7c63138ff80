//! What a program's `tx_pcap` does to the file that is already there, and when packets reach it.

use std::fs;

use pollmode::{App, Burst, Config, Plan, PortConfig, Runtime};
use pollmode_testbed::capture;
use pollmode_testbed::frames::sequence;

use crate::assert_says;

fn plan(outputs: &[&str]) -> Plan {
    let mut config = Config::default();
    for (nth, output) in outputs.iter().enumerate() {
        let device = format!("net_pcap{nth},tx_pcap={output}");
        config.add_port(device.parse().unwrap(), PortConfig::default());
    }
    Plan::new(config).unwrap()
}

#[test]
fn a_runtime_overwrites_it_once_every_port_has_started_and_keeps_others_out() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("out.pcap").display().to_string();
    fs::write(&path, "precious").unwrap();
    Runtime::start(plan(&[&path, "/dev/full"])).unwrap_err();
    assert_eq!(fs::read(&path).unwrap(), b"precious");

    let runtime = Runtime::start(plan(&[&path])).unwrap();
    assert!(capture::read(&path).is_empty());
    assert_says(&Runtime::open(plan(&[&path])).unwrap_err().to_string(), &[&path, "locked"]);
    runtime.close().unwrap();
    Runtime::start(plan(&[&path])).unwrap();
}

#[test]
fn a_plain_file_has_each_burst_at_once_and_one_with_a_buffer_by_the_close() {
    let folder = tempfile::tempdir().unwrap();
    let [plain, buffered] = ["a", "b"].map(|name| folder.path().join(name).display().to_string());
    let runtime = Runtime::start(plan(&[&plain, &format!("{buffered},buffer_mib=1")])).unwrap();
    let (frames, mut caches, mut burst) = (sequence(100, 60), runtime.caches(), Burst::new(1));
    for port in runtime.ports() {
        let mut queue = port.tx_queue(0).unwrap();
        for frame in &frames {
            burst.push(caches.of(&port.pool()).alloc_copy(frame).unwrap()).unwrap();
            assert_eq!(queue.send(&mut burst, &mut caches), 1);
        }
    }
    assert!(capture::read(&plain) == frames && runtime.ports()[0].stats().tx.packets == 100);
    runtime.close().unwrap();
    assert!(capture::read(&buffered) == frames);
}

#[test]
fn an_app_sets_it_aside() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("out.pcap");
    fs::write(&path, "precious").unwrap();
    let mut app = App::new();
    app.port(&format!("net_pcap0,tx_pcap={}", path.display())).unwrap();
    app.stage(|_burst, _worker| ());
    app.start().unwrap().stop().unwrap();
    let mut files = fs::read_dir(folder.path()).unwrap().map(|entry| entry.unwrap().path());
    assert_eq!(fs::read(files.find(|file| *file != path).unwrap()).unwrap(), b"precious");
    assert!(capture::read(&path).is_empty());
}
