//! Pairs a firmware-managed queue pair with a receive-only one, as a vDPA driver does to hear of a
//! device's events, and takes both to RTS.
//!
//! ```sh
//! cargo build --features verbs --example devx_pair
//! ci/softnic/run --model mlx5 -- target/debug/examples/devx_pair soft0
//! ```

use pollmode::rdma::{DevxDevice, DevxQueuePair, DevxRings};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let device = DevxDevice::open(&std::env::args().nth(1).ok_or("usage: devx_pair DEVICE")?)?;
    let firmware = DevxQueuePair::firmware_managed(&device)?;
    let receiver = DevxQueuePair::new(
        &device,
        DevxRings { send_blocks: 0, receives: 64, receive_segments: 1 },
    )?;

    // `firmware.connect(&receiver)` does all of this.
    firmware.init()?;
    receiver.init()?;
    firmware.ready_to_receive(receiver.number())?;
    receiver.ready_to_receive(firmware.number())?;
    firmware.ready_to_send()?;
    receiver.ready_to_send()?;

    for (name, pair) in [("firmware-managed", &firmware), ("receive-only", &receiver)] {
        println!("{name} queue pair {:#x} is {:?}", pair.number(), pair.query()?);
    }
    Ok(())
}
