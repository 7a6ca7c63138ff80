//! `set verbose`: a description of each packet. This is for debugging, and the one thing that prints
//! from the poll loop.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering};

use pollmode::flow::Action;
use pollmode::header::{Ethernet, Header, IpVersion, Layout, Network, protocol};
use pollmode::{Burst, Flags, Mbuf, QueueId};

use super::packet_type;
use crate::console;

const RECEIVED: u8 = 1;
const SENT: u8 = 2;

/// The level: 1 for received packets, 2 for sent ones, and more for both. Clones share it.
#[derive(Clone, Debug, Default)]
pub struct Verbosity(Arc<AtomicU8>);

impl Verbosity {
    /// Returns the old level.
    pub fn set(&self, level: u8) -> u8 {
        self.0.swap(level, Ordering::Relaxed)
    }

    fn shows(&self, side: u8) -> bool {
        self.0.load(Ordering::Relaxed).min(RECEIVED | SENT) & side != 0
    }
}

/// Describes the packets of one stream.
#[derive(Clone)]
pub struct Verbose {
    pub level: Verbosity,
    pub rx: QueueId,
    pub tx: QueueId,
    pub pool: String,
}

impl Verbose {
    #[inline]
    pub fn is_on(&self) -> bool {
        self.level.0.load(Ordering::Relaxed) != 0
    }

    #[cold]
    pub fn received(&self, burst: &mut Burst) {
        self.show(burst, RECEIVED);
    }

    pub fn sent(&self, burst: &mut Burst) {
        self.show(burst, SENT);
    }

    fn show(&self, burst: &mut Burst, side: u8) {
        if burst.is_empty() || !self.level.shows(side) {
            return;
        }
        let (QueueId { port, queue }, verb, noun) = if side == RECEIVED {
            (self.rx, "received", "Receive")
        } else {
            (self.tx, "sent", "Send")
        };
        let mut lines =
            vec![format!("port {port}/queue {queue}: {verb} {} packets\n", burst.len())];
        for packet in burst.iter() {
            // A copy, since gathering the headers would change the segments that are being shown.
            let frame = packet.to_vec();
            let network = Layout::parse(&frame).and_then(|layout| layout.network);
            let parts =
                [self.metadata(packet, &frame, queue), packet_type::describe(&frame)].concat();
            let flags = if side == RECEIVED {
                receive_flags(packet, network)
            } else {
                send_flags(packet, network)
            };
            lines.push(format!(
                "  {} - {noun} queue={queue:#x}\n  ol_flags: {flags}\n",
                parts.join(" - ")
            ));
        }
        console::print(lines.concat());
    }

    fn metadata(&self, packet: &Mbuf, frame: &[u8], queue: u16) -> Vec<String> {
        let ethernet = Ethernet::at(frame, 0).copied().unwrap_or_default();
        let always = format!(
            "src={} - dst={} - pool={} - type={:#06x} - length={} - nb_segs={}",
            ethernet.source,
            ethernet.destination,
            self.pool,
            ethernet.ether_type.get(),
            packet.len(),
            packet.segments().count()
        );
        let known = [
            Some(always),
            packet.hash().map(|hash| format!("RSS hash={hash:#x} - RSS queue={queue:#x}")),
            own_mark(packet).map(|mark| format!("FDIR matched ID={mark:#x}")),
            packet.time().map(|time| format!("timestamp {} ", time.as_nanos())),
            packet.stripped_vlan().map(|tci| format!("VLAN tci={tci:#x}")),
        ];
        known.into_iter().flatten().collect()
    }
}

/// The mark, unless a rule has only flagged the packet.
fn own_mark(packet: &Mbuf) -> Option<u32> {
    packet.mark().filter(|&mark| mark != Action::FLAG_MARK)
}

fn receive_flags(packet: &Mbuf, network: Option<Network>) -> String {
    let mut flags = packet.flags();
    // IPv6 has no checksum, so cards call any that they have checked good.
    if flags.intersects(Flags::VERDICTS) && network.is_some_and(|ip| ip.version == IpVersion::V6) {
        flags |= Flags::IP_CHECKSUM_GOOD;
    }
    let status = |good, bad| match (flags.contains(good), flags.contains(bad)) {
        (true, _) => "GOOD",
        (_, true) => "BAD",
        _ => "UNKNOWN",
    };
    let named = |flag, names: &'static str| if flags.contains(flag) { names } else { "" };
    format!(
        "{}{}{}RTE_MBUF_F_RX_L4_CKSUM_{} RTE_MBUF_F_RX_IP_CKSUM_{} {}{}RTE_MBUF_F_RX_OUTER_L4_CKSUM_UNKNOWN ",
        named(Flags::VLAN_STRIPPED, "RTE_MBUF_F_RX_VLAN "),
        named(Flags::HASH, "RTE_MBUF_F_RX_RSS_HASH "),
        named(Flags::MARK, "RTE_MBUF_F_RX_FDIR "),
        status(Flags::L4_CHECKSUM_GOOD, Flags::L4_CHECKSUM_BAD),
        status(Flags::IP_CHECKSUM_GOOD, Flags::IP_CHECKSUM_BAD),
        named(Flags::VLAN_STRIPPED, "RTE_MBUF_F_RX_VLAN_STRIPPED "),
        own_mark(packet).map_or("", |_| "RTE_MBUF_F_RX_FDIR_ID "),
    )
}

fn send_flags(packet: &Mbuf, network: Option<Network>) -> String {
    let transport = match network.filter(|_| packet.flags().contains(Flags::FILL_L4_CHECKSUM)) {
        Some(network) if network.protocol == protocol::UDP => "UDP_CKSUM",
        Some(_) => "TCP_CKSUM",
        None => "L4_NO_CKSUM",
    };
    let named = |flag, name| if packet.flags().contains(flag) { name } else { "" };
    format!(
        "{}{}RTE_MBUF_F_TX_{transport} {}",
        named(Flags::INSERT_VLAN, "RTE_MBUF_F_TX_VLAN "),
        named(Flags::FILL_IP_CHECKSUM, "RTE_MBUF_F_TX_IP_CKSUM "),
        named(Flags::SEGMENT, "RTE_MBUF_F_TX_TCP_SEG "),
    )
}
