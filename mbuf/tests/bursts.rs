//! Copying a burst, and dealing it out.

use pollmode_mbuf::{Burst, Caches, Flags, Hugepages, Mbuf, Pool, PoolConfig};
use proptest::prelude::*;

fn pool(buffers: u32) -> Pool {
    let mut config = PoolConfig::new(buffers);
    config.placement.hugepages = Hugepages::Never;
    Pool::new(config).unwrap()
}

fn burst_of(pool: &Pool, frames: &[Vec<u8>]) -> Burst {
    let (mut burst, mut caches) = (Burst::new(64), Caches::default());
    frames.iter().for_each(|it| burst.push(caches.of(pool).alloc_copy(it).unwrap()).unwrap());
    burst
}

fn frames_of(burst: &Burst) -> Vec<Vec<u8>> {
    burst.iter().map(Mbuf::to_vec).collect()
}

fn frames() -> impl Strategy<Value = Vec<Vec<u8>>> {
    let len = prop_oneof![60 => 0..80_usize, 1 => 2000..2100_usize];
    prop::collection::vec(len.prop_flat_map(|len| prop::collection::vec(any::<u8>(), len)), 0..40)
}

proptest! {
    #[test]
    fn copies_are_whole_as_far_as_there_is_room(frames in frames(), limit in 2..50_usize) {
        let (pool, mut caches) = (pool(256), Caches::default());
        let (mut originals, mut copies) = (burst_of(&pool, &frames), burst_of(&pool, &[vec![1]]));
        originals.iter_mut().for_each(|packet| packet.set_hash(7));
        copies.set_limit(limit);
        let count = caches.of(&pool).clone_burst(&originals, &mut copies);
        prop_assert_eq!((count, copies.room()), (frames.len().min(limit - 1), limit - 1 - count));
        prop_assert_eq!(&frames_of(&copies)[1..], &frames[..count]);
        prop_assert!(copies[1..].iter().all(|copy| copy.hash() == Some(7)));
        prop_assert_eq!(copies.tally().bytes, 1 + frames[..count].concat().len());
        prop_assert_eq!(copies.tally().flags.contains(Flags::HASH), count > 0);
    }

    #[test]
    fn each_dealt_packet_ends_in_one_place(frames in frames(), set: u32, most in 0..40_usize, room in 1..40_usize) {
        let pool = pool(256);
        let (mut burst, mut hand) = (burst_of(&pool, &frames), Burst::new(room));
        let dealt = frames.len().min(most).min(32);
        let wanted: Vec<_> = (0..dealt).filter(|nth| set >> nth & 1 != 0).take(room).collect();
        let mut dealer = burst.deal(most);
        prop_assert_eq!([dealer.give(set, &mut hand), dealer.give(set, &mut hand)], [wanted.len(), 0]);
        let first_left = (0..dealt).find(|nth| !wanted.contains(nth)).map(|nth| frames[nth].clone());
        prop_assert_eq!(dealer.next().map(|packet| packet.to_vec()), first_left);
        drop(dealer);
        prop_assert!(frames_of(&hand).iter().eq(wanted.iter().map(|&nth| &frames[nth])));
        prop_assert_eq!(&frames_of(&burst), &frames[dealt..]);
        drop((burst, hand));
        prop_assert_eq!(pool.available(), 256);
    }
}
