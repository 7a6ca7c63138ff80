//! The destination of each frame that one queue sends.

use fastrand::Rng;

use super::list::List;
use super::{Destinations, Order};

/// So many destinations are chosen at a time, so that the cache misses of a long list overlap.
const BATCH: usize = 128;

#[derive(Clone, Copy, Default)]
pub struct Destination {
    pub address: u128,
    pub port: u16,
    /// Whether the next frame belongs to the next source.
    pub ends_turn: bool,
}

/// A place in a list.
#[derive(Clone, Copy)]
struct Cursor {
    range: usize,
    value: u128,
    last: u128,
}

impl Cursor {
    /// The place after `skipped` values, which are fewer than the list has.
    fn new(list: &List, mut skipped: u128) -> Self {
        let mut range = 0;
        loop {
            let [first, last] = list.ends(range);
            if skipped <= last - first {
                return Self { range, value: first + skipped, last };
            }
            (range, skipped) = (range + 1, skipped - (last - first) - 1);
        }
    }

    /// Returns whether the list has begun again.
    #[inline(always)]
    fn advance(&mut self, list: &List) -> bool {
        if self.value < self.last {
            self.value += 1;
            return false;
        }
        self.range = if self.range + 1 < list.len() { self.range + 1 } else { 0 };
        [self.value, self.last] = list.ends(self.range);
        self.range == 0
    }
}

enum Choice {
    InOrder { address: Cursor, port: Cursor },
    Random(Rng),
}

pub struct Sequence {
    lists: Destinations,
    choice: Choice,
    batch: [Destination; BATCH],
    taken: usize,
}

impl Sequence {
    /// That of queue `nth` of `queues`. In order, each starts at its own offset, so that a short run covers all.
    pub fn new(lists: &Destinations, nth: u64, queues: u64) -> Self {
        let Destinations { addresses, ports, order } = lists;
        let choice = match *order {
            Order::Sequential => {
                let (all, nth, queues) = (
                    addresses.count.saturating_mul(ports.count),
                    u128::from(nth),
                    u128::from(queues),
                );
                let skipped = all / queues * nth + all % queues * nth / queues;
                Choice::InOrder {
                    address: Cursor::new(addresses, skipped % addresses.count),
                    port: Cursor::new(ports, skipped / addresses.count),
                }
            }
            Order::Random { seed } => {
                let mut root = Rng::with_seed(seed);
                (0..nth).for_each(|_| _ = root.fork());
                Choice::Random(root.fork())
            }
        };
        Self { lists: lists.clone(), choice, batch: [Destination::default(); BATCH], taken: BATCH }
    }

    #[inline(always)]
    pub fn take(&mut self) -> Destination {
        if self.taken >= BATCH {
            self.choose_batch();
            self.taken = 0;
        }
        self.taken += 1;
        self.batch[self.taken - 1]
    }

    #[inline(never)]
    fn choose_batch(&mut self) {
        let (addresses, ports) = (&*self.lists.addresses, &*self.lists.ports);
        match &mut self.choice {
            Choice::InOrder { address, port } => {
                for to in &mut self.batch {
                    (to.address, to.port) = (address.value, port.value as u16);
                    to.ends_turn = address.advance(addresses) && port.advance(ports);
                }
            }
            Choice::Random(rng) => {
                let slots = self.batch.iter_mut();
                slots.zip(draw(addresses, rng)).for_each(|(to, address)| to.address = address);
                for (to, port) in self.batch.iter_mut().zip(draw(ports, rng)) {
                    (to.port, to.ends_turn) = (port as u16, true);
                }
            }
        }
    }
}

/// A batch of values. Each range is as likely as any other, so that the short prefixes of a routing table do not
/// take all the traffic.
#[inline(always)]
fn draw<'a>(list: &List, rng: &'a mut Rng) -> impl Iterator<Item = u128> + use<'a> {
    let mut ranges = [list.ends(0); BATCH];
    if list.len() > 1 {
        // No branch here depends on what is loaded.
        ranges.fill_with(|| list.ends(rng.u32(..list.len() as u32) as usize));
    }
    ranges.into_iter().map(|[first, last]| match u64::try_from(last - first) {
        Ok(0) => first,
        Ok(span) => first + u128::from(rng.u64(..=span)),
        Err(_) => rng.u128(first..=last),
    })
}
