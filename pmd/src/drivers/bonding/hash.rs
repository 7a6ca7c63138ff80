//! Which member sends a frame, in the modes that balance. Both directions of a flow hash alike.

use super::options::Policy;
use super::roles::{self, Members};
use crate::base::split_mix::mix;
use crate::header::{Fragment, Layout};
use crate::limits::MAX_MEMBERS;

/// The member for each value of the hash.
pub(super) struct Buckets([u8; 256]);

impl Buckets {
    /// Each of `count` members has its own buckets, and those of a member that is not `sending` go to the others.
    /// So a loss moves no flow between the rest.
    pub(super) fn new(count: usize, sending: Members) -> Self {
        Self(std::array::from_fn(|bucket| {
            let own = bucket % count.max(1);
            // Each bucket ranks the others in an order of its own, so a second loss moves no more than the first.
            let rank = |&other: &usize| mix((bucket * MAX_MEMBERS + other) as u64);
            let stand_in = || roles::each(sending).max_by_key(rank).unwrap_or(own);
            (if sending & 1 << own != 0 { own } else { stand_in() }) as u8
        }))
    }

    #[inline(always)]
    pub(super) fn member(&self, hash: u8) -> usize {
        self.0[usize::from(hash)].into()
    }
}

/// Each field's two ends are added, so that both directions hash alike. DPDK takes their exclusive or, which is
/// the same for all flows whose address and port rise together. What is not IP has only its MAC addresses.
#[inline(always)]
pub(super) fn hash(policy: Policy, frame: &[u8]) -> u8 {
    let macs = || frame.first_chunk::<12>().map_or(0, |macs| sum(&macs[2..6]) + sum(&macs[8..]));
    let word = match policy {
        Policy::L2 => macs(),
        Policy::L23 => macs() << 29 ^ network(frame, false).unwrap_or(0),
        Policy::L34 => network(frame, true).unwrap_or_else(macs),
    };
    (word.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8
}

/// Only the first fragment has ports, so no fragment is hashed by them.
#[inline(always)]
fn network(frame: &[u8], with_ports: bool) -> Option<u64> {
    let (addresses, ports) = if let Some(headers) = Layout::plain_ipv4(frame) {
        (sum(&headers[26..34]), headers.last_chunk::<4>())
    } else {
        let network = Layout::parse(frame)?.network?;
        let ports = network.ports().filter(|_| network.fragment == Fragment::Whole);
        (sum(frame.get(network.addresses())?), ports.and_then(|it| frame.get(it)?.first_chunk()))
    };
    let ports = ports.filter(|_| with_ports).map_or(0, |&[a, b, c, d]| {
        u64::from(u16::from_be_bytes([a, b])) + u64::from(u16::from_be_bytes([c, d]))
    });
    Some(addresses ^ ports << 35)
}

#[inline(always)]
fn sum(bytes: &[u8]) -> u64 {
    bytes.as_chunks().0.iter().map(|word| u64::from(u32::from_be_bytes(*word))).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn losing_a_member_moves_only_its_buckets_and_spreads_them() {
        for count in 2..=6 {
            for before in 1..1 << count {
                for lost in roles::each(before).filter(|lost| before != 1 << lost) {
                    let after = before & !(1 << lost);
                    let [old, new] = [before, after].map(|set| Buckets::new(count, set).0);
                    assert!(old.iter().zip(new).all(|(&old, new)| old == new || old == lost as u8));
                    let due = 256 / after.count_ones() as usize;
                    for member in roles::each(after) {
                        let share = new.iter().filter(|&&it| usize::from(it) == member).count();
                        assert!(share.abs_diff(due) <= due / 4, "{after:b}: {share}, not {due}");
                    }
                }
            }
        }
    }
}
