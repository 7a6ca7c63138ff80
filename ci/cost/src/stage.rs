//! What a stage spends on sending packets one by one.

use std::time::Duration;

use pollmode::{App, Result};

/// Forwards between null ports through `Worker::send` for a second, and returns the packets that it moved.
pub fn send_each() -> Result<u64> {
    let mut app = App::new();
    app.port("net_null0")?;
    let output = app.port("net_null1,no-rx=1")?;
    app.stage(move |burst, worker| burst.drain().for_each(|packet| worker.send(output, packet)));
    let service = app.start()?;
    std::thread::sleep(Duration::from_secs(1));
    service.stop()?;
    Ok(service.snapshot().forwards.iter().map(|forward| forward.received).sum())
}
