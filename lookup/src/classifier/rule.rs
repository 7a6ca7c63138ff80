//! A classifier's rule, and what can be wrong with one.

use std::ops::RangeInclusive;

use ipnet::IpNet;
use pollmode_mbuf::header::protocol;

/// The most rules that a [`Classifier`](super::Classifier) can have.
pub const MAX_CLASSIFIER_RULES: usize = 1_000_000;

const ALL_PORTS: RangeInclusive<u16> = 0..=u16::MAX;

/// Which packets a rule of a [`Classifier`](super::Classifier) matches, and its priority.
///
/// The default matches every IPv4 and IPv6 packet at priority 0, and each method narrows it. Only TCP and UDP have
/// ports. Those of other packets, and of fragments after the first, count as 0.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct ClassifierRule {
    pub(super) priority: u32,
    pub(super) source: Option<IpNet>,
    pub(super) destination: Option<IpNet>,
    pub(super) source_ports: RangeInclusive<u16>,
    pub(super) destination_ports: RangeInclusive<u16>,
    pub(super) protocol: Option<u8>,
}

impl Default for ClassifierRule {
    fn default() -> Self {
        Self {
            priority: 0,
            source: None,
            destination: None,
            source_ports: ALL_PORTS,
            destination_ports: ALL_PORTS,
            protocol: None,
        }
    }
}

impl ClassifierRule {
    /// Of the rules that match a packet, the one with the lowest number wins, or the oldest of several.
    pub fn priority(self, priority: u32) -> Self {
        Self { priority, ..self }
    }

    /// The source is in `prefix`, so the packet is of that IP version. Bits after the prefix are ignored.
    pub fn source(self, prefix: IpNet) -> Self {
        Self { source: Some(prefix), ..self }
    }

    /// Likewise for the destination.
    pub fn destination(self, prefix: IpNet) -> Self {
        Self { destination: Some(prefix), ..self }
    }

    /// The source port is one of `ports`.
    pub fn source_ports(self, ports: RangeInclusive<u16>) -> Self {
        Self { source_ports: ports, ..self }
    }

    /// Likewise for the destination.
    pub fn destination_ports(self, ports: RangeInclusive<u16>) -> Self {
        Self { destination_ports: ports, ..self }
    }

    /// IP carries this [`protocol`], after any extension headers.
    pub fn protocol(self, protocol: u8) -> Self {
        Self { protocol: Some(protocol), ..self }
    }

    pub(super) fn check(&self) -> Result<(), ClassifierError> {
        if let (Some(source), Some(destination)) = (self.source, self.destination)
            && source.addr().is_ipv4() != destination.addr().is_ipv4()
        {
            return Err(ClassifierError::MixedVersions(source, destination));
        }
        let portless =
            self.protocol.filter(|&other| !matches!(other, protocol::TCP | protocol::UDP));
        for ports in [&self.source_ports, &self.destination_ports] {
            if ports.is_empty() {
                return Err(ClassifierError::EmptyRange(*ports.start(), *ports.end()));
            }
            if let Some(protocol) = portless.filter(|_| *ports != ALL_PORTS) {
                return Err(ClassifierError::NoPorts(protocol));
            }
        }
        Ok(())
    }
}

/// Why a [`Classifier`](super::Classifier) cannot take a rule.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ClassifierError {
    /// Its source and its destination are of different IP versions.
    #[error("no packet goes from {0} to {1}; make one rule for IPv4 and one for IPv6")]
    MixedVersions(IpNet, IpNet),
    /// A range of ports, from the first to the second, is empty.
    #[error("there is no port from {0} to {1}; put the lower one first")]
    EmptyRange(u16, u16),
    /// It has ports, and this protocol.
    #[error("ports are matched for TCP and UDP, and not for protocol {0}; leave them out")]
    NoPorts(u8),
    /// The classifier has all the rules that it can.
    #[error("a classifier can have {MAX_CLASSIFIER_RULES} rules; remove some, or merge neighbours")]
    Full,
    /// The classifier can no longer tell which rule is older.
    #[error("a classifier can be given {} rules in its life; build a new one", u32::MAX)]
    TooManyInserts,
    /// One of several rules is at fault: its position, from 0, and why.
    #[error("rule {0}: {1}")]
    InRule(usize, Box<ClassifierError>),
}
