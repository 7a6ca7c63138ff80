//! Spreading frames over the function's queues (`iavf_config_rss`).

use zerocopy::IntoBytes;
use zerocopy::little_endian::U16;

use super::channel::Channel;
use super::virtchnl::{Features, Operation, Resources};
use crate::header::IpVersion;
use crate::{Error, Result, RssConfig, RssFields};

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
    let Some(rss) = rss else {
        // The table has sent all to the first queue, so a refusal does no harm.
        return channel.exchange(Operation::SetRssKinds, &[0; 8]).map(drop);
    };
    channel.request(Operation::SetRssKey, &message(&rss.effective_long_key()))?;
    let wanted = KINDS.iter().filter(|&&(version, _)| !rss.fields.over(version).is_empty());
    let answer = channel.exchange(Operation::GetRssKinds, &[])?;
    if let Some(&offered) = answer.body.first_chunk().filter(|_| answer.status == 0) {
        let kinds = wanted.fold(0, |all, (_, bits)| all | bits) & u64::from_le_bytes(offered);
        channel.request(Operation::SetRssKinds, &kinds.to_le_bytes()).map(drop)
    } else if wanted.count() == KINDS.len() {
        // An older ice knows neither message, and hashes every kind.
        Ok(())
    } else {
        Err(Error::runtime("its physical function cannot hash only one version of IP")
            .with_remedy("hash both, or give that a newer driver"))
    }
}
