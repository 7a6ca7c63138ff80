//! Which output each connection goes to, by weighted rendezvous hashing.
//!
//! A connection's hash gives it a bucket. Each bucket ranks the outputs by their names and weights alone, and goes to the
//! best that works. So losing, adding or removing an output moves no connection between the others.

use std::sync::Arc;
use std::time::Duration;

use crate::base::split_mix::mix;
use crate::plan::Share;

/// Four outputs then differ from their due by about 2%.
const BUCKET_BITS: u32 = 13;

#[derive(Clone)]
pub(super) struct Shares {
    outputs: Vec<Share>,
    /// For each bucket all the outputs, the best first.
    rankings: Arc<[u16]>,
    /// For each bucket the output in use.
    chosen: Box<[u16]>,
    /// The output of what is not IP.
    first: usize,
    /// For each output, how long it has had its link, and whether it is in use.
    up_for: Vec<Option<Duration>>,
    works: Vec<bool>,
}

impl Shares {
    fn new(shares: Vec<Share>) -> Self {
        let rankings = (0..1 << BUCKET_BITS).flat_map(|bucket| ranking(&shares, bucket)).collect();
        let (chosen, count) = (vec![0; 1 << BUCKET_BITS].into(), shares.len());
        let (up_for, works) = (vec![Some(Duration::MAX); count], vec![true; count]);
        let mut made = Self { outputs: shares, rankings, chosen, first: 0, up_for, works };
        made.choose();
        made
    }

    /// Making one takes long, and a reload's workers wait for that. So those in `made` are used again.
    pub(super) fn among(made: &mut Vec<Self>, shares: Vec<Share>) -> Self {
        made.iter().find(|other| other.outputs == shares).cloned().unwrap_or_else(|| {
            made.push(Self::new(shares));
            made[made.len() - 1].clone()
        })
    }

    /// The output of a connection with this hash, or of a frame that has none.
    #[inline]
    pub(super) fn output(&self, hash: Option<u64>) -> usize {
        hash.map_or(self.first, |hash| {
            self.chosen[(hash >> (u64::BITS - BUCKET_BITS)) as usize].into()
        })
    }

    /// Takes for each output how long it has had its link, if it has one.
    #[inline]
    pub(super) fn follow(&mut self, up_for: impl Iterator<Item = Option<Duration>>) {
        self.up_for.iter_mut().zip(up_for).for_each(|(known, time)| *known = time);
        let mut has_changed = false;
        for (works, new) in self.works.iter_mut().zip(outputs_in_use(&self.outputs, &self.up_for)) {
            has_changed |= std::mem::replace(works, new) != new;
        }
        if has_changed {
            self.choose();
        }
    }

    /// With no link at all, each output keeps its own share, and counts it as dropped.
    #[cold]
    fn choose(&mut self) {
        let works = &self.works;
        self.first = works.iter().position(|&works| works).unwrap_or(0);
        for (chosen, ranking) in self.chosen.iter_mut().zip(self.rankings.chunks(works.len())) {
            *chosen =
                *ranking.iter().find(|&&output| works[usize::from(output)]).unwrap_or(&ranking[0]);
        }
    }
}

/// Whether each output may be given connections, when it has had its link for so long.
#[inline]
pub(crate) fn outputs_in_use(
    outputs: &[Share],
    up_for: &[Option<Duration>],
) -> impl Iterator<Item = bool> {
    let is_up = |output: usize| up_for[output] >= Some(outputs[output].return_after);
    // If all that return were used at once, the first whose delay ended would take the others' connections.
    let only = if (0..outputs.len()).any(is_up) {
        None
    } else {
        (0..outputs.len()).max_by_key(|&output| up_for[output])
    };
    (0..outputs.len())
        .map(move |output| is_up(output) || (only == Some(output) && up_for[output].is_some()))
}

/// The bucket's own output, then the standbys, then the others.
fn ranking(shares: &[Share], bucket: u64) -> Vec<u16> {
    // The least of exponential variables is each one's in proportion to its rate.
    let cost = |share: &Share| {
        let uniform =
            ((mix(share.name_hash ^ mix(bucket)) >> 11) + 1) as f64 / (1_u64 << 53) as f64;
        -uniform.ln() / f64::from(share.weight)
    };
    let mut ranked: Vec<_> = shares
        .iter()
        .zip(0..)
        .map(|(share, output)| (!share.is_standby, cost(share), output))
        .collect();
    ranked.sort_by(|one, other| one.0.cmp(&other.0).then(one.1.total_cmp(&other.1)));
    let standbys = ranked.iter().take_while(|(is_active, ..)| !is_active).count();
    ranked[..=standbys].rotate_right(1);
    ranked.into_iter().map(|(.., output)| output).collect()
}

/// The hash of an output's name. It is the same in every process, so two balancers with one file agree.
#[cfg(any(test, feature = "config"))]
pub(crate) fn hash_name(name: &str) -> u64 {
    name.bytes().fold(0, |hash, byte| mix(hash ^ u64::from(byte)))
}

#[cfg(test)]
mod tests {
    use super::*;

    const UP: Option<Duration> = Some(Duration::MAX);
    const DELAY: Duration = Duration::from_secs(5);

    /// Each letter names an output. A capital is a standby, and a letter after `2` weighs twice as much.
    fn shares(names: &str) -> Shares {
        let share = |name: &str| Share {
            name_hash: hash_name(name.trim_start_matches('2')),
            weight: if name.starts_with('2') { 2 } else { 1 },
            is_standby: name.ends_with(char::is_uppercase),
            return_after: DELAY,
        };
        Shares::new(names.split(' ').map(share).collect())
    }

    fn outputs(shares: &Shares) -> Vec<usize> {
        (0..1 << BUCKET_BITS)
            .map(|bucket| shares.output(Some(bucket << (64 - BUCKET_BITS))))
            .collect()
    }

    #[track_caller]
    fn assert_parts(outputs: &[usize], parts: &[usize]) {
        for (output, part) in parts.iter().enumerate() {
            let due = outputs.len() * part / parts.iter().sum::<usize>();
            let count = outputs.iter().filter(|&&chosen| chosen == output).count();
            assert!(count.abs_diff(due) <= due / 14, "output {output} has {count} for {due}");
        }
    }

    #[test]
    fn outputs_get_shares_by_weight_and_a_standby_none() {
        assert_parts(&outputs(&shares("a b c d")), &[1, 1, 1, 1]);
        assert_parts(&outputs(&shares("a 2b c S")), &[1, 2, 1, 0]);
    }

    #[test]
    fn only_a_dead_outputs_connections_move_and_they_return_after_the_delay() {
        let mut shares = shares("a b c d");
        let before = outputs(&shares);
        shares.follow([None, UP, UP, UP].into_iter());
        let during = outputs(&shares);
        assert_parts(&during, &[0, 1, 1, 1]);
        assert!(before.iter().zip(&during).all(|(&old, &new)| old == new || old == 0));
        shares.follow([Some(DELAY / 2), UP, UP, UP].into_iter());
        assert!(outputs(&shares) == during && shares.output(None) == 1);
        shares.follow([Some(DELAY), UP, UP, UP].into_iter());
        assert!(outputs(&shares) == before && shares.output(None) == 0);
    }

    #[test]
    fn an_output_that_is_added_anywhere_takes_only_its_share() {
        let (before, after) = (outputs(&shares("a b c")), outputs(&shares("new a b c")));
        assert_parts(&after, &[1, 1, 1, 1]);
        assert!(before.iter().zip(after).all(|(old, new)| new == old + 1 || new == 0));
    }

    #[test]
    fn a_standby_takes_all_of_a_dead_outputs_share_while_it_has_a_link() {
        let mut shares = shares("a b c S");
        let before = outputs(&shares);
        shares.follow([UP, None, UP, UP].into_iter());
        assert!(before.iter().zip(outputs(&shares)).all(|(&old, new)| new == [0, 3, 2][old]));
        shares.follow([UP, None, UP, None].into_iter());
        assert_parts(&outputs(&shares), &[1, 0, 1, 0]);
    }

    #[test]
    fn outputs_that_return_one_after_another_each_take_only_their_share() {
        let mut shares = shares("a b c d");
        let (before, mut last) = (outputs(&shares), vec![0; 1 << BUCKET_BITS]);
        for now in 0..9_u64 {
            shares
                .follow((0..4).map(|returned| now.checked_sub(returned).map(Duration::from_secs)));
            let next = outputs(&shares);
            assert!(last.iter().zip(&next).all(|(old, new)| old == new || *new as u64 + 5 == now));
            last = next;
        }
        assert!(last == before);
    }

    #[test]
    fn the_only_link_is_used_at_once_and_with_none_each_output_keeps_its_share() {
        let mut shares = shares("a b");
        let before = outputs(&shares);
        shares.follow([None, Some(Duration::ZERO)].into_iter());
        assert_parts(&outputs(&shares), &[0, 1]);
        shares.follow([None, None].into_iter());
        assert!(outputs(&shares) == before);
    }
}
