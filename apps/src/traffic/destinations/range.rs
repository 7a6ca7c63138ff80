//! A range of addresses or of ports, as people write it.

use std::fmt::{self, Display};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use crate::values::Parsed;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Port,
    Ipv4,
    Ipv6,
}

impl Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Port => "a port",
            Self::Ipv4 => "IPv4",
            Self::Ipv6 => "IPv6",
        })
    }
}

impl Kind {
    pub fn address(self, number: u128) -> IpAddr {
        if self == Self::Ipv6 {
            Ipv6Addr::from(number).into()
        } else {
            Ipv4Addr::from(number as u32).into()
        }
    }
}

/// Both ends are part of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Range {
    pub kind: Kind,
    pub first: u128,
    pub last: u128,
}

impl Range {
    /// A port, or `FIRST-LAST`.
    pub fn of_ports(text: &str) -> Parsed<Self> {
        Self::between(text, |end| {
            let port: u16 = end.parse().map_err(|_| {
                "expected a port from 0 to 65535, or a range such as 1024-2047".to_owned()
            })?;
            Ok((Kind::Port, port.into()))
        })
    }

    /// An address, `FIRST-LAST` or a prefix.
    pub fn of_addresses(text: &str) -> Parsed<Self> {
        let Some((start, len)) = text.split_once('/') else { return Self::between(text, address) };
        let (kind, first) = address(start.trim())?;
        let bits = if kind == Kind::Ipv6 { Ipv6Addr::BITS } else { Ipv4Addr::BITS };
        let len = len.trim().parse().ok().filter(|&len: &u32| len <= bits);
        let len = len.ok_or_else(|| format!("expected a prefix length from 0 to {bits}"))?;
        let hosts = u128::MAX.unbounded_shr(u128::BITS - bits + len);
        if first & hosts != 0 {
            let network = kind.address(first & !hosts);
            return Err(format!(
                "it has bits set after its prefix; write {network}/{len}, or the address alone"
            ));
        }
        Ok(Self { kind, first, last: first | hosts })
    }

    fn between(text: &str, end: impl Fn(&str) -> Parsed<(Kind, u128)>) -> Parsed<Self> {
        let (kind, first) = end(text.split('-').next().unwrap_or(text).trim())?;
        let last = text.split_once('-').map(|(_, last)| end(last.trim())).transpose()?;
        match last.unwrap_or((kind, first)) {
            (other, _) if other != kind => {
                Err(format!("it goes from {kind} to {other}; give both ends in one version"))
            }
            (_, last) if last < first => Err("it ends before it begins; swap its ends".to_owned()),
            (_, last) => Ok(Self { kind, first, last }),
        }
    }
}

fn address(text: &str) -> Parsed<(Kind, u128)> {
    match text.parse() {
        Ok(IpAddr::V4(address)) => Ok((Kind::Ipv4, address.to_bits().into())),
        Ok(IpAddr::V6(address)) => Ok((Kind::Ipv6, address.to_bits())),
        Err(_) => Err("expected an address, a range such as 10.0.0.1-10.0.0.9, or a prefix such as 10.0.0.0/8".to_owned()),
    }
}
