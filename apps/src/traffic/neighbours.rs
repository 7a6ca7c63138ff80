//! One port as an IP host on bare queues: it resolves the next hop, and answers requests for its address.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use pollmode::header::{Frame, MacAddr, NeighbourMessage};
use pollmode::ip::{self, NeighbourAction, Neighbours};
use pollmode::{Burst, Caches, Error, Pool, Result, RxQueue, TxQueue};

use super::frames::Endpoints;
use crate::signals::Interruption;

const SHORTEST_FRAME: usize = 60;
const RESOLVE_TIMEOUT: Duration = Duration::from_millis(3500);

/// One of our ports, with the source addresses of these endpoints.
#[derive(Clone, Copy)]
pub struct IpHost(pub Endpoints);

impl IpHost {
    pub fn is_target_of(&self, message: &NeighbourMessage) -> bool {
        message.asks_for == Some(self.0.addresses[0])
    }

    pub fn answer(
        &self,
        request: &NeighbourMessage,
        tx: &mut TxQueue,
        pool: &Pool,
        caches: &mut Caches,
    ) {
        self.send(request.reply(self.0.macs[0], false), tx, pool, caches);
    }

    /// Sends one frame if there is room. A neighbour that gets no reply retries.
    fn send(&self, frame: Option<Frame<'_>>, tx: &mut TxQueue, pool: &Pool, caches: &mut Caches) {
        let Some(mut frame) = frame.map(|frame| self.0.tagged(frame)) else { return };
        frame.resize(frame.len().max(SHORTEST_FRAME), 0);
        let mut burst = Burst::new(1);
        if caches.of(pool).alloc_copy(&frame).is_some_and(|packet| burst.push(packet).is_ok()) {
            tx.send(&mut burst, caches);
        }
    }

    /// Receives a burst from each queue, answers its requests, and returns all its messages.
    pub fn listen(
        &self,
        rx: &mut [RxQueue],
        tx: &mut TxQueue,
        pool: &Pool,
        caches: &mut Caches,
    ) -> Vec<NeighbourMessage> {
        let (mut burst, mut messages) = (Burst::new(super::BURST), Vec::new());
        for queue in rx {
            queue.receive(&mut burst, caches);
            messages
                .extend(burst.iter().filter_map(|packet| NeighbourMessage::parse(packet.data())));
            caches.free(&mut burst);
        }
        for request in messages.iter().filter(|message| self.is_target_of(message)) {
            self.answer(request, tx, pool, caches);
        }
        messages
    }

    /// Sends requests until `gateway` replies, and returns its MAC address.
    pub fn resolve(
        &self,
        gateway: IpAddr,
        rx: &mut [RxQueue],
        tx: &mut TxQueue,
        pool: &Pool,
        interruption: &Interruption,
    ) -> Result<MacAddr> {
        let (start, mut neighbours, mut caches) =
            (Instant::now(), Neighbours::new(), Caches::new([pool]));
        let (own, mut next_tick) = ((self.0.macs[0], self.0.addresses[0]), Duration::ZERO);
        while start.elapsed() < RESOLVE_TIMEOUT && !interruption.is_requested() {
            let now = start.elapsed();
            if now >= next_tick {
                let mut ask = |action| {
                    if let NeighbourAction::Ask(_, address, known) = action {
                        self.send(
                            Frame::neighbour_request(own, address, known),
                            tx,
                            pool,
                            &mut caches,
                        );
                    }
                };
                neighbours.tick(now, &mut ask);
                neighbours.seek(0, gateway, now, ask);
                next_tick = now + ip::TICK;
            }
            tx.reap(&mut caches);
            for message in self.listen(rx, tx, pool, &mut caches) {
                neighbours.hear(0, &message, false, now, drop);
            }
            if let Some(mac) = neighbours.find(0, gateway) {
                return Ok(mac);
            }
            std::thread::sleep(Duration::from_micros(100));
        }
        let silent = Error::runtime(format!("the gateway {gateway} does not answer {}", own.1));
        Err(silent.with_remedy("check the cable and the VLAN, and that both addresses are in one network, or give --dst-mac"))
    }
}
