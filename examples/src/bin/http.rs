//! A web server: smoltcp's TCP/IP on one pair of queues, polled by this program's own thread.
//!
//! ```text
//! http DEVICE IP/LEN
//! ```
#![forbid(unsafe_code)]

use std::time::Duration;

use pollmode::{
    Burst, Caches, Config, Mbuf, Plan, Pool, PortConfig, Runtime, RxQueue, Sleeper, TxQueue,
};
use smoltcp::iface::{self, Interface, SocketSet};
use smoltcp::phy::{self, DeviceCapabilities};
use smoltcp::socket::tcp;
use smoltcp::time::Instant;
use smoltcp::wire::EthernetAddress;

const RESPONSE: &[u8] =
    b"HTTP/1.1 200 OK\r\nContent-Length: 21\r\nConnection: close\r\n\r\nHello from pollmode!\n";
const CONNECTIONS: usize = 16;

/// smoltcp moves one packet at a time, so it works on the bursts between two polls.
struct Nic {
    rx: RxQueue,
    tx: TxQueue,
    arrived: Burst,
    leaving: Burst,
    caches: Caches,
    pool: Pool,
}

struct Arrived(Mbuf);

/// A buffer, and the burst that has room for it.
struct Slot<'a>(Mbuf, &'a mut Burst);

impl phy::Device for Nic {
    type RxToken<'a> = Arrived;
    type TxToken<'a> = Slot<'a>;

    fn receive(&mut self, now: Instant) -> Option<(Arrived, Slot<'_>)> {
        let has_room = self.leaving.room() > 0;
        let packet = has_room.then(|| self.arrived.pop_front())??;
        Some((Arrived(packet), self.transmit(now)?))
    }

    fn transmit(&mut self, _: Instant) -> Option<Slot<'_>> {
        let cache = self.caches.of(&self.pool);
        let buffer = cache.alloc(cache.data_room()).filter(|_| self.leaving.room() > 0)?;
        Some(Slot(buffer, &mut self.leaving))
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.max_transmission_unit = 1514;
        capabilities
    }
}

impl phy::RxToken for Arrived {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(self.0.data())
    }
}

impl phy::TxToken for Slot<'_> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(mut self, len: usize, write: F) -> R {
        self.0.truncate(len);
        let result = write(self.0.data_mut());
        self.1.push(self.0).expect("there was room");
        result
    }
}

fn serve(socket: &mut tcp::Socket<'_>) {
    if !socket.is_open() {
        socket.listen(80).expect("it is closed");
    }
    let has_request = socket.peek(usize::MAX).is_ok_and(|bytes| bytes.ends_with(b"\r\n\r\n"));
    let has_given_up = socket.state() == tcp::State::CloseWait;
    if (has_request && socket.send_slice(RESPONSE).is_ok()) || has_given_up {
        socket.close();
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [device, address] = &std::env::args().skip(1).collect::<Vec<_>>()[..] else {
        return Err("usage: http DEVICE IP/LEN".into());
    };
    let address = address.parse().or(Err("expected an address such as 192.0.2.9/24"))?;
    let mut config = Config::default();
    config.add_port(device.parse()?, PortConfig::default());
    let runtime = Runtime::start(Plan::new(config)?)?;
    let port = &runtime.ports()[0];
    let (rx, tx, pool) = (port.rx_queue(0)?, port.tx_queue(0)?, port.pool());
    let mut nic = Nic {
        rx,
        tx,
        arrived: Burst::new(32),
        leaving: Burst::new(32),
        caches: runtime.caches(),
        pool,
    };

    let settings = iface::Config::new(EthernetAddress(port.info().mac.0).into());
    let mut interface = Interface::new(settings, &mut nic, Instant::now());
    interface.update_ip_addrs(|addresses| addresses.extend([address]));
    let mut sockets = SocketSet::new(Vec::new());
    for _ in 0..CONNECTIONS {
        let buffer = || tcp::SocketBuffer::new(vec![0; 4096]);
        let mut socket = tcp::Socket::new(buffer(), buffer());
        socket.set_timeout(Some(Duration::from_secs(10).into()));
        sockets.add(socket);
    }

    let mut sleeper = Sleeper::default();
    loop {
        for (_, smoltcp::socket::Socket::Tcp(socket)) in sockets.iter_mut() {
            serve(socket);
        }
        let received = nic.rx.receive(&mut nic.arrived, &mut nic.caches);
        interface.poll(Instant::now(), &mut nic, &mut sockets);
        nic.tx.send(&mut nic.leaving, &mut nic.caches);
        if nic.tx.reap(&mut nic.caches) || !nic.leaving.is_empty() || !nic.arrived.is_empty() {
            sleeper.back_off();
        }
        if received == 0 {
            nic.rx.arm(&mut sleeper);
            sleeper.sleep(
                interface
                    .poll_delay(Instant::now(), &sockets)
                    .map_or(Duration::MAX, Duration::from),
            );
        }
    }
}
