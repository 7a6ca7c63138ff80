//! Spreading frames over the function's queues (`iavf_config_rss`).

use zerocopy::IntoBytes;
use zerocopy::little_endian::{U16, U64};

use super::channel::Channel;
use super::virtchnl::{Features, Operation, Resources};
use crate::header::IpVersion;
use crate::{Result, RssConfig, RssFields};

/// What i40e and ice give a function.
const TABLE_LEN: usize = 64;
const KEY_LEN: usize = 52;
/// The eight kinds of packet over each version of IP (`enum iavf_filter_pctype`).
const KINDS: [(IpVersion, u64); 2] = [(IpVersion::V4, 0xff << 29), (IpVersion::V6, 0xff << 39)];

/// Whether the card can hash just as `rss` says. The 700 series hashes TCP and UDP with their ports, or not at all.
pub(super) fn can_follow(rss: &RssConfig) -> bool {
    let is_all_or_none = |version| {
        [RssFields::empty(), RssFields::all().over(version)].contains(&rss.fields.over(version))
    };
    let fits = |table: &Vec<u16>| table.chunks(TABLE_LEN).all(|part| table.starts_with(part));
    KINDS.iter().all(|&(version, _)| is_all_or_none(version)) && rss.table.as_ref().is_none_or(fits)
}

pub(super) fn is_offered(resources: &Resources) -> bool {
    resources.has(Features::RSS_BY_PF)
        && (resources.rss_key_len, resources.rss_table_len)
            == ((KEY_LEN as u32).into(), (TABLE_LEN as u32).into())
}

/// Spreads frames over `queues`, or with no `rss` gives them all to the first.
pub(super) fn spread(channel: &mut Channel, rss: Option<&RssConfig>, queues: u16) -> Result<()> {
    if !is_offered(&channel.resources) {
        return Ok(());
    }
    let rss = rss.filter(|_| queues > 1);
    let vsi = channel.resources.vsi;
    // C's structure has a byte of padding.
    let message =
        |bytes: &[u8]| [[vsi, U16::new(bytes.len() as u16)].as_bytes(), bytes, &[0]].concat();
    let table =
        rss.map_or(Ok(vec![0]), |rss| rss.effective_table(queues)).expect("the plan checked it");
    let entries: Vec<_> = table.iter().cycle().take(TABLE_LEN).map(|&queue| queue as u8).collect();
    channel.request(Operation::SetRssTable, &message(&entries))?;
    let mut kinds = 0;
    if let Some(rss) = rss {
        channel.request(Operation::SetRssKey, &message(&rss.effective_long_key()))?;
        let wanted = KINDS.iter().filter(|&&(version, _)| !rss.fields.over(version).is_empty());
        let offered: U64 = channel.query(Operation::GetRssKinds, &[])?;
        kinds = wanted.fold(0, |all, (_, bits)| all | bits) & offered.get();
    }
    channel.request(Operation::SetRssKinds, &kinds.to_le_bytes()).map(drop)
}
