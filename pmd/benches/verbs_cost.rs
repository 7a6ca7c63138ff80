//! Moves 64-byte frames from `soft1` to `soft0`, in bursts of 32, and prints how many. `ci/bench` runs
//! this under callgrind, and counts the instructions of the two functions below, less the device's.

use std::time::Duration;

use pollmode::{Burst, Caches, Config, Plan, Pool, PortConfig, Result, Runtime, RxQueue, TxQueue};

const BURSTS: usize = 2000;
const BURST: usize = 32;

/// Takes buffers, posts them, and frees those of the burst before.
#[inline(never)]
fn measured_send(tx: &mut TxQueue, pool: &Pool, burst: &mut Burst, caches: &mut Caches) -> usize {
    caches.of(pool).alloc_burst(burst, 64);
    tx.send(burst, caches)
}

/// Receives, refills the queue, and frees what came.
#[inline(never)]
fn measured_receive(rx: &mut RxQueue, burst: &mut Burst, caches: &mut Caches) -> usize {
    let received = rx.receive(burst, caches);
    caches.free(burst);
    received
}

fn main() -> Result<()> {
    let (mut config, mut port) = (Config::default(), PortConfig::default());
    // With an RSS parent. The frames are not IP, so all reach the first child.
    port.rx_queues = 2;
    config.add_port("net_verbs0,dev=soft0".parse()?, port.clone());
    config.add_port("net_verbs1,dev=soft1".parse()?, port);
    let runtime = Runtime::start(Plan::new(config)?)?;
    let (mut rx, mut tx) = (runtime.ports()[0].rx_queue(0)?, runtime.ports()[1].tx_queue(0)?);
    let (pool, mut caches, mut burst) =
        (runtime.ports()[1].pool(), runtime.caches(), Burst::new(BURST));

    for _ in 0..BURSTS {
        let mut expected = measured_send(&mut tx, &pool, &mut burst, &mut caches);
        assert_eq!(expected, BURST);
        while expected > 0 {
            // The model works meanwhile, so that few polls are empty. Those that are count too.
            std::thread::sleep(Duration::from_millis(2));
            expected -= measured_receive(&mut rx, &mut burst, &mut caches);
        }
    }
    println!("{}", BURSTS * BURST);
    Ok(())
}
