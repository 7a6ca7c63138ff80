//! `csum`: recomputing checksums.

use std::sync::atomic::{AtomicU64, Ordering};

use pollmode::header::{Header, IpVersion, Ipv6, Layout, Udp, protocol};
use pollmode::{Burst, Context, Flags, Forward, Mbuf, checksum};

use super::Surroundings;

/// The packets that a receiving port flagged. It does so only when asked to verify checksums.
#[derive(Debug, Default)]
pub struct BadChecksums {
    ip: AtomicU64,
    transport: AtomicU64,
}

impl BadChecksums {
    /// The bad IP checksums, and the bad TCP and UDP ones.
    pub fn counts(&self) -> (u64, u64) {
        (self.ip.load(Ordering::Relaxed), self.transport.load(Ordering::Relaxed))
    }
}

pub struct Csum(pub Surroundings);

impl Forward for Csum {
    fn forward(&mut self, burst: &mut Burst, _: &mut Context<'_>) {
        let (flagged, bad) = (burst.tally().flags, &self.0.bad_checksums);
        for (flag, counter) in
            [(Flags::IP_CHECKSUM_BAD, &bad.ip), (Flags::L4_CHECKSUM_BAD, &bad.transport)]
        {
            if flagged.contains(flag) {
                let count = burst.iter().filter(|packet| packet.flags().contains(flag)).count();
                counter.fetch_add(count as u64, Ordering::Relaxed);
            }
        }
        for packet in burst.iter_mut() {
            packet.gather_headers();
            self.0.readdress(packet.data_mut());
            recompute(packet);
        }
    }
}

fn recompute(packet: &mut Mbuf) -> Option<()> {
    let network = Layout::parse(packet.data())?.network?;
    checksum::fill_ip(packet.data_mut(), &network);
    let transport = network.whole_transport()?;
    // As in DPDK, what is behind IPv6 extension headers is left alone, and UDP without a checksum gets none.
    let extended =
        network.version == IpVersion::V6 && transport.offset > network.offset + Ipv6::LEN;
    let unchecked = transport.protocol == protocol::UDP
        && Udp::at(packet.data(), transport.offset)?.checksum.get() == 0;
    (!extended && !unchecked && checksum::fill_transport(packet, &network)).then_some(())
}
