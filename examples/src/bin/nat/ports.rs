//! The public addresses and ports, and the inside end that has each. All workers share them.

use std::fmt;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use pollmode::header::protocol;

/// How many ports are tried before all are taken to be in use, and how many of those only if they are preferred.
const ATTEMPTS: usize = 128;
const CHOOSY_ATTEMPTS: usize = 32;

/// A protocol, an address, and a port or the identifier of an echo.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Endpoint(u64);

impl Endpoint {
    pub const NONE: Self = Self(0);

    pub fn new(end: SocketAddrV4, protocol: u8) -> Self {
        Self(
            u64::from(protocol) << 48 | u64::from(end.ip().to_bits()) << 16 | u64::from(end.port()),
        )
    }

    pub fn protocol(self) -> u8 {
        (self.0 >> 48) as u8
    }

    pub fn address(self) -> SocketAddrV4 {
        SocketAddrV4::new(Ipv4Addr::from((self.0 >> 16) as u32), self.0 as u16)
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", ["tcp", "udp", "icmp"][row(self.protocol())], self.address())
    }
}

fn row(protocol: u8) -> usize {
    match protocol {
        protocol::TCP => 0,
        protocol::UDP => 1,
        _ => 2,
    }
}

pub struct Ports {
    first: Ipv4Addr,
    addresses: u32,
    /// By address, protocol and port.
    holders: Vec<AtomicU64>,
}

impl Ports {
    pub fn new(first: Ipv4Addr, addresses: usize) -> Self {
        let holders =
            (0..(addresses * 3) << 16).map(|_| AtomicU64::new(Endpoint::NONE.0)).collect();
        Self { first, addresses: addresses as u32, holders }
    }

    pub fn is_public(&self, address: Ipv4Addr) -> bool {
        address.to_bits().wrapping_sub(self.first.to_bits()) < self.addresses
    }

    fn slot(&self, public: SocketAddrV4, protocol: u8) -> Option<&AtomicU64> {
        let address = public.ip().to_bits().checked_sub(self.first.to_bits())? as usize;
        self.holders.get((address * 3 + row(protocol)) << 16 | usize::from(public.port()))
    }

    pub fn holder(&self, public: SocketAddrV4, protocol: u8) -> Endpoint {
        self.slot(public, protocol).map_or(Endpoint::NONE, |slot| Endpoint(slot.load(Relaxed)))
    }

    /// Takes a port at random, of the same parity and range as that of `inside`. A host always gets the same address.
    pub fn claim(
        &self,
        inside: Endpoint,
        mut is_preferred: impl FnMut(SocketAddrV4) -> bool,
    ) -> Option<SocketAddrV4> {
        let (own, protocol) = (inside.address(), inside.protocol());
        let address = Ipv4Addr::from(self.first.to_bits() + own.ip().to_bits() % self.addresses);
        let range = if own.port() < 1024 && protocol != protocol::ICMP {
            2..=1023
        } else {
            1024..=u16::MAX
        };
        (0..ATTEMPTS).find_map(|attempt| {
            let public =
                SocketAddrV4::new(address, fastrand::u16(range.clone()) & !1 | own.port() & 1);
            let is_wanted = self.holder(public, protocol) == Endpoint::NONE
                && (attempt >= CHOOSY_ATTEMPTS || is_preferred(public));
            let slot = self.slot(public, protocol).filter(|_| is_wanted)?;
            slot.compare_exchange(Endpoint::NONE.0, inside.0, Relaxed, Relaxed).ok().map(|_| public)
        })
    }

    pub fn release(&self, public: SocketAddrV4, protocol: u8) {
        self.slot(public, protocol).iter().for_each(|slot| slot.store(Endpoint::NONE.0, Relaxed));
    }
}
