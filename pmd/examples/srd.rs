//! Sends numbered messages between two SRD endpoints of an EFA, and puts them back in order.
//!
//! ```sh
//! cargo build --features verbs --example srd
//! ci/softnic/run --model efa -- target/debug/examples/srd soft0
//! ```
//!
//! Between hosts, each would get the other's `Address::to_bytes` by some other way, such as TCP.

use std::error::Error;
use std::time::Duration;

use pollmode::rdma::{Adapter, DatagramEndpoint, DatagramSettings};
use pollmode::{Burst, Caches, Pool, PoolConfig};

const COUNT: u32 = 10_000;

fn main() -> Result<(), Box<dyn Error>> {
    let device = std::env::args().nth(1).ok_or("usage: srd DEVICE")?;
    let (adapter, pool) = (Adapter::open(&device, 1, None)?, Pool::new(PoolConfig::new(2048))?);
    let mut sender = DatagramEndpoint::srd(&adapter, &pool, DatagramSettings::default())?;
    let mut receiver = DatagramEndpoint::srd(&adapter, &pool, DatagramSettings::default())?;

    let (mut outgoing, mut incoming, mut caches) =
        (Burst::new(32), Burst::new(32), Caches::new([&pool]));
    let (mut unsent, mut arrived) = (0..COUNT, Vec::new());
    while arrived.len() < COUNT as usize {
        for number in unsent.by_ref().take(outgoing.room()) {
            let message =
                caches.of(&pool).alloc_copy(&number.to_be_bytes()).ok_or("the pool is empty")?;
            outgoing.push(message).expect("there was room");
        }
        // What does not fit stays in the burst for the next turn.
        sender.send_to(&mut outgoing, &receiver.address(), &mut caches)?;
        if sender.sent().total_dropped() > 0 {
            return Err("a message could not be delivered".into());
        }
        if receiver.receive(&mut incoming, &mut caches)? == 0 {
            receiver.wait(Duration::from_millis(1));
        }
        for message in incoming.iter() {
            arrived.push(u32::from_be_bytes(message.data().try_into()?));
        }
        caches.free(&mut incoming);
    }

    let overtaken = arrived.windows(2).filter(|pair| pair[0] > pair[1]).count();
    arrived.sort_unstable();
    if !arrived.into_iter().eq(0..COUNT) {
        return Err("a message came twice".into());
    }
    println!("{COUNT} messages arrived once each, {overtaken} of them behind a later one");
    Ok(())
}
