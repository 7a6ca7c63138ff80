//! `csum`: recomputing checksums.

use std::sync::atomic::{AtomicU64, Ordering};

use pollmode::header::{
    Header, IpVersion, Ipv6, Layout, Network, Tcp, TunnelKind, Udp, gre, protocol,
};
use pollmode::{Burst, Context, Flags, Forward, Mbuf, checksum};

use super::StreamSettings;

/// Counts of packets with bad checksums. A port flags those only when it is set to verify checksums.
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

/// What `csum` does to the packets for one port.
#[derive(Clone, Copy, Debug, Default)]
#[expect(clippy::struct_excessive_bools, reason = "one for each switch")]
pub struct CsumSettings {
    /// Which checksums are left to the port.
    pub offloads_ip: bool,
    pub offloads_udp: bool,
    pub offloads_tcp: bool,
    /// No port is asked for SCTP's, so this only says so.
    pub offloads_sctp: bool,
    pub offloads_outer_ip: bool,
    pub offloads_outer_udp: bool,
    pub keeps_addresses: bool,
    /// Whether the checksums above are those inside a tunnel.
    pub parses_tunnels: bool,
    /// As `segment_size`, for TCP inside a tunnel.
    pub tunnel_segment_size: u16,
    /// The port cuts TCP packets with more payload than this, unless it is 0.
    pub segment_size: u16,
}

pub struct Csum(pub StreamSettings);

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
            if !self.0.csum.keeps_addresses {
                self.0.readdress(packet.data_mut());
            }
            recompute(packet, self.0.csum);
        }
    }
}

fn recompute(packet: &mut Mbuf, settings: CsumSettings) -> Option<()> {
    let layout = Layout::parse(packet.data())?;
    let tunnel = settings.parses_tunnels.then(|| layout.encapsulation(packet.data())).flatten();
    let Some(tunnel) = tunnel else { return recompute_level(packet, &layout.network?, settings) };
    // A port fills in only the outermost checksums.
    let in_software = CsumSettings::default();
    if let Some(inner) = tunnel.inner.and_then(|inner| inner.network) {
        // Each piece would need a sequence number of its own.
        let is_numbered =
            tunnel.kind == TunnelKind::Gre && packet.data()[tunnel.offset] & gre::HAS_SEQUENCE != 0;
        let is_cut = !is_numbered
            && layout.network.is_some_and(|outer| outer.end == inner.end)
            && needs_cutting(packet, &inner, settings.tunnel_segment_size);
        if is_cut {
            packet.set_segment_size(settings.tunnel_segment_size);
            return Some(());
        }
        recompute_level(packet, &inner, in_software);
    }
    checksum::fill_gre(packet, &layout.network?);
    let (offloads_ip, offloads_udp) = (settings.offloads_outer_ip, settings.offloads_outer_udp);
    recompute_level(
        packet,
        &layout.network?,
        CsumSettings { offloads_ip, offloads_udp, ..in_software },
    )
}

fn needs_cutting(packet: &Mbuf, network: &Network, size: u16) -> bool {
    let transport = network.whole_transport().filter(|it| size > 0 && it.protocol == protocol::TCP);
    let payload =
        transport.and_then(|it| Some(it.offset + Tcp::at(packet.data(), it.offset)?.header_len()));
    payload.is_some_and(|payload| network.end > payload + usize::from(size))
        && checksum::can_fill_transport(packet, network)
}

fn recompute_level(packet: &mut Mbuf, network: &Network, settings: CsumSettings) -> Option<()> {
    if settings.offloads_ip && network.version == IpVersion::V4 {
        packet.insert_flags(Flags::FILL_IP_CHECKSUM);
    } else {
        checksum::fill_ip(packet.data_mut(), network);
    }
    let transport = network.whole_transport()?;
    // As in DPDK, what is behind IPv6 extension headers is left alone, and UDP without a checksum gets none.
    let extended =
        network.version == IpVersion::V6 && transport.offset > network.offset + Ipv6::LEN;
    let is_udp = transport.protocol == protocol::UDP;
    let unchecked = is_udp && Udp::at(packet.data(), transport.offset)?.checksum.get() == 0;
    if extended
        || unchecked
        || checksum::fill_sctp(packet, network)
        || !checksum::can_fill_transport(packet, network)
    {
        return None;
    }
    if needs_cutting(packet, network, settings.segment_size) {
        packet.set_segment_size(settings.segment_size);
    } else if (is_udp && settings.offloads_udp) || (!is_udp && settings.offloads_tcp) {
        packet.insert_flags(Flags::FILL_L4_CHECKSUM);
    } else {
        checksum::fill_transport(packet, network);
    }
    Some(())
}
