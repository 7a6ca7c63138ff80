//! A learning switch.
//!
//! ```text
//! switch DEVICE...
//! ```
#![forbid(unsafe_code)]

use std::time::Duration;

use pollmode::header::{Ethernet, Header, MacAddr};
use pollmode::lookup::FlowTable;
use pollmode::{App, Burst, Mbuf, PortId, Worker};

const MOST_STATIONS: usize = 8192;
const AGE: Duration = Duration::from_mins(5);

struct Switch {
    ports: usize,
    /// The port on which each source address was last seen.
    stations: FlowTable<MacAddr, PortId>,
}

fn addresses(packet: &Mbuf) -> Option<[MacAddr; 2]> {
    Ethernet::at(packet.data(), 0).map(|header| [header.source, header.destination])
}

impl Switch {
    fn forward(&mut self, burst: &mut Burst, worker: &mut Worker) {
        let keys = burst.iter().flat_map(|packet| addresses(packet).unwrap_or_default());
        let (input, mut found) = (worker.input(), self.stations.lookup(keys, worker.now()));
        for (position, packet) in burst.drain().enumerate() {
            let Some([source, _]) = addresses(&packet) else {
                worker.discard(packet, "runt");
                continue;
            };
            if !source.is_multicast() && found.insert(2 * position, input).is_err() {
                worker.count("not_learnt", 1);
            }
            // Only what a station sends shows that it is still there, so this must not refresh it.
            match found.peek(2 * position + 1) {
                Some(&port) if port == input => worker.discard(packet, "same_port"),
                Some(&port) => worker.send(port, packet),
                None => {
                    for port in (0..self.ports).filter(|&port| port != input) {
                        worker.send_copy(port, &packet);
                    }
                    worker.count("flooded", 1);
                }
            }
        }
    }
}

fn app(devices: &[String]) -> pollmode::Result<App> {
    let (mut app, ports) = (App::new(), devices.len());
    for device in devices {
        app.port(device)?;
    }
    let stations = || FlowTable::new(MOST_STATIONS, AGE).expect("a MiB is free");
    app.stage_with(move |_| Switch { ports, stations: stations() }, Switch::forward);
    Ok(app)
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let devices: Vec<_> = std::env::args().skip(1).collect();
    if devices.is_empty() {
        return Err("usage: switch DEVICE...".into());
    }
    let mut app = app(&devices)?;
    app.serve_control("switch");
    Ok(app.start()?.wait()?)
}

#[test]
fn it_floods_until_it_has_learnt_and_again_once_it_has_forgotten() -> pollmode::Result<()> {
    use pollmode::header::Frame;
    use pollmode::testkit::Bench;

    let there = Frame::ethernet(0x88b5, b"hello");
    let back = there.between(Frame::DESTINATION, Frame::SOURCE);
    let mut bench = Bench::new(app(&["net_null0", "net_null1", "net_null2"].map(String::from))?)?;
    let copies = |bench: &mut Bench| [0, 1, 2].map(|port| bench.sent(port).len());

    assert_eq!(copies(bench.feed(0, there).run()), [0, 1, 1]);
    assert_eq!(copies(bench.feed(2, back).run()), [1, 0, 0]);
    assert_eq!(copies(bench.advance(Duration::from_secs(299)).feed(0, there).run()), [0, 0, 1]);
    assert_eq!(copies(bench.advance(Duration::from_secs(1)).feed(0, there).run()), [0, 1, 1]);
    assert_eq!(copies(bench.feed(0, back).run()), [0, 0, 0]);
    assert_eq!(
        (bench.snapshot().counter("flooded"), bench.snapshot().dropped("same_port")),
        (2, 1)
    );
    Ok(())
}
