//! The parts of IP that a router, a NAT or a tunnel's end needs.
//!
//! | To | Use |
//! | --- | --- |
//! | Have addresses, find neighbours, send ICMP, and fit packets to a link | [`Host`] |
//! | Put fragments together | [`Reassembler`] |
//! | Know a later fragment's ports without that | [`FragmentPorts`] |
//! | Find neighbours in a loop of your own | [`Neighbours`] |
//!
//! Each worker has its own, in its [state](crate::App::stage_with). None allocates on traffic, and each has a fixed limit.
//!
//! ```
//! use pollmode::ip::{self, Host, NextHop, Refusal};
//! use pollmode::header::{IcmpError, ParsedPacket};
//! use pollmode::{App, Worker};
//!
//! let mut app = App::new();
//! let (lan, wan) = (app.port("net_null0")?, app.port("net_null1")?);
//! let mut host = Host::new(&mut app);
//! host.add_address(lan, "10.0.0.1/24".parse()?);
//! host.add_address(wan, "192.0.2.2/24".parse()?);
//! let gateway = host.next_hop("192.0.2.1".parse()?)?;
//!
//! let route = move |packet: &mut ParsedPacket, worker: &Worker| -> Result<NextHop, Refusal> {
//!     let mut headers = packet.headers().or(Err("malformed"))?;
//!     let hop = match headers.ipv4().ok_or(IcmpError::NoRoute)?.destination {
//!         [10, 0, 0, _] => NextHop::on_link(lan),
//!         _ => gateway,
//!     };
//!     headers.take_hop_within(worker.mtu(hop.port()))?;
//!     Ok(hop)
//! };
//! app.stage_with(move |_| host.clone(), move |host, burst, worker| {
//!     host.receive(burst, worker);
//!     for mut packet in burst.parse().drain() {
//!         match route(&mut packet, worker) {
//!             Ok(hop) => host.send(hop, packet.into_mbuf(), worker),
//!             Err(refusal) => host.refuse(packet.into_mbuf(), refusal, worker),
//!         }
//!     }
//! })
//! .every(ip::TICK, Host::tick);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod addresses;
mod datagram;
mod errors;
mod fragment_ports;
mod host;
mod neighbours;
mod reassembly;

pub use errors::Refusal;
pub use fragment_ports::FragmentPorts;
pub use host::{Host, NextHop};
pub use neighbours::{NeighbourAction, Neighbours};
pub use reassembly::Reassembler;

/// How often to call [`Host::tick`] and [`Reassembler::tick`].
pub const TICK: std::time::Duration = std::time::Duration::from_millis(250);

/// A table whose entries its owner removes. Its hash has a secret, and it never allocates again.
fn index<K: Copy + Eq + std::hash::Hash, V>(capacity: usize) -> crate::lookup::FlowTable<K, V> {
    crate::lookup::FlowTable::new(capacity, std::time::Duration::MAX)
        .expect("there is memory for a small table")
}
