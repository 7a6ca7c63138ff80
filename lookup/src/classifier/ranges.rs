//! Rules and keys as the engine takes them. In each 16 bits of a key, a prefix is a range too, so one vector
//! comparison checks all the fields of an IPv4 rule.

use std::array::from_fn;
use std::net::IpAddr;
use std::ops::RangeInclusive;

use pollmode_mbuf::header::{FiveTuple, FlowKey};
use zerocopy::IntoBytes;

use super::ClassifierRule;
use super::tuple_merge::Pattern;

/// The words of a key: the addresses, the ports, and the protocol below the family.
pub(super) const IPV4_WORDS: usize = 4;
/// The last two are zero, to fill a vector.
pub(super) const IPV6_WORDS: usize = 12;

/// The key of a packet as if it had the IP version with `N` words. If it has not, its family matches no such rule.
#[inline(always)]
pub(super) fn words<const N: usize>(key: &FlowKey) -> [u32; N] {
    let address_words = if N == IPV4_WORDS { 1 } else { 4 };
    let all = key.as_bytes().as_chunks().0;
    from_fn(|word| match word.checked_sub(2 * address_words) {
        None => u32::from_be_bytes(all[word / address_words * 4 + word % address_words]),
        Some(0) => u32::from_be_bytes(key.ports),
        Some(1) => u32::from_le_bytes(all[9]),
        Some(_) => 0,
    })
}

/// The keys of which each half of each word is at most `spans` above `lows`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Ranges<const N: usize> {
    lows: [u32; N],
    spans: [u32; N],
}

impl<const N: usize> Default for Ranges<N> {
    fn default() -> Self {
        Self { lows: [0; N], spans: [0; N] }
    }
}

impl<const N: usize> Ranges<N> {
    /// What `rule` matches of the IP version with `N` words, if anything.
    pub(super) fn of(rule: &ClassifierRule) -> Option<Self> {
        let (family, every_address) = match N {
            IPV4_WORDS => (FlowKey::IPV4, [IpAddr::from([0; 4]), IpAddr::from([u8::MAX; 4])]),
            _ => (FlowKey::IPV6, [IpAddr::from([0_u8; 16]), IpAddr::from([u8::MAX; 16])]),
        };
        let [source, destination] = [rule.source, rule.destination]
            .map(|prefix| prefix.map_or(every_address, |net| [net.network(), net.broadcast()]));
        let ends = |ports: &RangeInclusive<u16>| [*ports.start(), *ports.end()];
        let corner = |end: usize| {
            let flow = FiveTuple {
                source: (source[end], ends(&rule.source_ports)[end]).into(),
                destination: (destination[end], ends(&rule.destination_ports)[end]).into(),
                protocol: rule.protocol.unwrap_or([0, u8::MAX][end]),
            };
            Some(FlowKey::from(flow)).filter(|key| key.family == family).map(|key| words::<N>(&key))
        };
        let (lows, highs) = (corner(0)?, corner(1)?);
        Some(Self { lows, spans: from_fn(|word| highs[word] - lows[word]) })
    }
}

#[inline(always)]
fn halves<const N: usize>(words: &[u32; N]) -> impl Iterator<Item = u16> {
    words.as_bytes().as_chunks().0.iter().map(|&half| u16::from_ne_bytes(half))
}

impl<const N: usize> Pattern<N> for Ranges<N> {
    /// Of a range, the prefix that its ends share.
    #[inline]
    fn mask(&self) -> [u32; N] {
        let prefix = |differing: u16| !(0xffff_u32 >> differing.leading_zeros()) & 0xffff;
        from_fn(|word| {
            let differing = self.lows[word] ^ (self.lows[word] + self.spans[word]);
            prefix((differing >> 16) as u16) << 16 | prefix(differing as u16)
        })
    }

    #[inline]
    fn value(&self) -> [u32; N] {
        self.lows
    }

    #[inline(always)]
    fn matches(&self, key: &[u32; N]) -> bool {
        let each = halves(key).zip(halves(&self.lows)).zip(halves(&self.spans));
        each.fold(0, |any, ((half, low), span)| any | half.wrapping_sub(low).saturating_sub(span))
            == 0
    }
}
