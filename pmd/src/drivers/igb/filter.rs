//! Which frames the card takes, and which queue it gives them to.

use super::registers::{
    MRQC, MTA, RA, RAH_AV, RCTL, RCTL_MPE, RCTL_UPE, RCTL_VFE, RETA, RSSRK, STATUS, VFTA,
};
use crate::driver::FilterBy;
use crate::drivers::common::card::{Registers, bit};
use crate::header::MacAddr;
use crate::{MacFilter, RssConfig, RssFields};

/// The entries in the redirection table.
pub(super) const TABLE_LEN: usize = 128;
/// The exact addresses that every model has room for.
const ADDRESSES: usize = 16;
/// The multicast and the VLAN table each have 4,096 bits.
const TABLE_WORDS: usize = 128;

const ENABLE_RSS: u32 = 2;
/// MRQC's bits for each kind of packet. Linux sets two for TCP over IPv6.
const HASHED: [(RssFields, u32); 6] = [
    (RssFields::IPV4_TCP, 1 << 16),
    (RssFields::IPV4, 1 << 17),
    (RssFields::IPV6_TCP, 1 << 18 | 1 << 21),
    (RssFields::IPV6, 1 << 20),
    (RssFields::IPV4_UDP, 1 << 22),
    (RssFields::IPV6_UDP, 1 << 23),
];

/// Who applies `filter` exactly. The card hashes groups, and passes frames that have no 802.1Q tag.
pub(super) fn applied_by(filter: &MacFilter) -> FilterBy {
    let has_exact_addresses =
        filter.macs.len() < ADDRESSES && !filter.macs.iter().any(|mac| mac.is_multicast());
    if has_exact_addresses && filter.vlans.is_empty() && !filter.isolated {
        FilterBy::Device
    } else {
        FilterBy::Software
    }
}

/// Makes the card take at least what `filter` does (`igb_set_rx_mode`).
pub(super) fn admit(registers: &Registers, filter: &MacFilter, own: MacAddr) {
    const MODES: u32 = RCTL_UPE | RCTL_MPE | RCTL_VFE;
    // A frame that both the old filter and the new admit must pass while the tables change.
    registers.update(RCTL, MODES, RCTL_UPE | RCTL_MPE);
    let (groups, mut stations): (Vec<MacAddr>, Vec<_>) =
        filter.macs.iter().partition(|mac| mac.is_multicast());
    stations.insert(0, filter.mac.unwrap_or(own));
    for slot in 0..ADDRESSES {
        let words = stations.get(slot).map_or([0; 2], |&MacAddr([a, b, c, d, e, f])| {
            [u32::from_le_bytes([a, b, c, d]), u32::from_le_bytes([e, f, 0, 0]) | RAH_AV]
        });
        for (offset, word) in [RA + 8 * slot, RA + 8 * slot + 4].into_iter().zip(words) {
            registers.write(offset, word);
            // Some bridges would merge the two writes (`igb_rar_set`).
            registers.read(STATUS);
        }
    }
    registers.write_all(MTA, bitmap(groups.into_iter().map(hash_of)));
    if !filter.vlans.is_empty() {
        // An I350 can lose a write to this table (`igb_write_vfta_i350`).
        (0..10).for_each(|_| registers.write_all(VFTA, bitmap(filter.vlans.iter().copied())));
    }

    let modes = bit(RCTL_UPE, filter.promiscuous || stations.len() > ADDRESSES)
        | bit(RCTL_MPE, filter.promiscuous || filter.all_multicast)
        | bit(RCTL_VFE, !filter.vlans.is_empty());
    registers.update(RCTL, MODES, modes);
}

/// A group's bit in the multicast table.
pub(super) fn hash_of(MacAddr(group): MacAddr) -> u16 {
    u16::from_le_bytes([group[4], group[5]]) >> 4
}

/// The address that the card loaded at its last reset.
pub(super) fn permanent_address(registers: &Registers) -> MacAddr {
    let words = [RA, RA + 4].map(|offset| registers.read(offset).to_le_bytes());
    MacAddr(std::array::from_fn(|nth| words.as_flattened()[nth]))
}

fn bitmap(bits: impl Iterator<Item = u16>) -> [u32; TABLE_WORDS] {
    let mut words = [0; TABLE_WORDS];
    bits.for_each(|bit| words[usize::from(bit) / 32 % TABLE_WORDS] |= 1 << (bit % 32));
    words
}

/// Spreads frames over `queues`, or with no `rss` gives them all to the first (`igb_setup_mrqc`).
pub(super) fn spread(registers: &Registers, rss: Option<&RssConfig>, queues: u16) {
    let Some(rss) = rss.filter(|_| queues > 1) else { return registers.write(MRQC, 0) };
    let words = |bytes: &[u8]| {
        bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).collect::<Vec<_>>()
    };
    let table = rss.effective_table(queues).expect("the plan checked the table");
    let entries: Vec<_> = table.iter().cycle().take(TABLE_LEN).map(|&queue| queue as u8).collect();
    registers.write_all(RSSRK, words(&rss.effective_key().0));
    registers.write_all(RETA, words(&entries));
    let hashed = HASHED.iter().filter(|(fields, _)| rss.fields.contains(*fields));
    registers.write(MRQC, hashed.fold(ENABLE_RSS, |all, (_, bits)| all | bits));
}
