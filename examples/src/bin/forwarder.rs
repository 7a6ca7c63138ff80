//! Forwards between two ports, and swaps the Ethernet addresses if asked to.
//!
//! ```text
//! forwarder DEVICE DEVICE [macswap]
//! ```
#![forbid(unsafe_code)]

use pollmode::App;
use pollmode::header::Ethernet;

fn app(left: &str, right: &str, swaps: bool) -> pollmode::Result<App> {
    let mut app = App::new();
    let (left, right) = (app.port(left)?, app.port(right)?);
    app.connect(left, right);
    if swaps {
        app.stage(|burst, _| burst.edit_headers(Ethernet::swap_addresses));
    } else {
        app.stage(|_, _| ());
    }
    Ok(app)
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut app = match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [left, right] => app(left, right, false)?,
        [left, right, mode] if mode == "macswap" => app(left, right, true)?,
        _ => return Err("usage: forwarder DEVICE DEVICE [macswap]".into()),
    };
    app.serve_control("forwarder");
    Ok(app.start()?.wait()?)
}

#[test]
fn frames_cross_both_ways_with_their_addresses_swapped() -> pollmode::Result<()> {
    use pollmode::header::Frame;

    let frame = Frame::ethernet(0x88b5, b"hello");
    let mut bench = pollmode::testkit::Bench::new(app("net_null0", "net_null1", true)?)?;
    bench.feed(0, frame).feed(1, frame.vlan(7)).run();
    let swapped = frame.between(Frame::DESTINATION, Frame::SOURCE);
    assert_eq!([bench.sent(1), bench.sent(0)], [[swapped], [swapped.vlan(7)]]);
    Ok(())
}
