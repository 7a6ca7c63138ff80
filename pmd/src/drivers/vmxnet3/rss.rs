//! Spreading frames over the receive queues (`UPT1_RSSConf`).

use crate::driver::vfio::{DmaMemory, PciDevice};
use crate::drivers::common::card::bit;
use crate::{Result, RssConfig, RssFields};

const KEY_LEN: usize = 40;
const TABLE_LEN: usize = 128;
pub(super) const LEN: usize = 8 + KEY_LEN + TABLE_LEN;
const TOEPLITZ: u16 = 1;
/// In the order of their bits. UDP's ports need revision 4.
const HASHED: [RssFields; 4] =
    [RssFields::IPV4, RssFields::IPV4_TCP, RssFields::IPV6, RssFields::IPV6_TCP];

pub(super) fn can_follow(rss: &RssConfig) -> bool {
    !rss.fields.intersects(RssFields::UDP)
        && rss.table.as_ref().is_none_or(|it| it.len() <= TABLE_LEN)
}

/// The settings, as the card reads them when it is activated.
pub(super) fn describe(pci: &PciDevice, rss: &RssConfig, queues: u16) -> Result<DmaMemory> {
    let kinds =
        (0..).zip(HASHED).map(|(nth, fields)| bit(1 << nth, rss.fields.contains(fields))).sum();
    let header = [kinds, TOEPLITZ, KEY_LEN as u16, TABLE_LEN as u16].map(u16::to_le_bytes);
    let table = rss.effective_table(queues).expect("the plan checked the table");
    let entries = table.iter().cycle().take(TABLE_LEN).map(|&queue| queue as u8);
    let mut memory = pci.alloc_dma(LEN, 8)?;
    let bytes = header.into_iter().flatten().chain(rss.effective_key().0).chain(entries);
    bytes.enumerate().for_each(|(offset, byte)| memory.write(offset, byte));
    Ok(memory)
}
