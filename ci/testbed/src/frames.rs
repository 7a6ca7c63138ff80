//! Frames, built by `etherparse` and not by the code under test.

use etherparse::{PacketBuilder, PacketBuilderStep};

/// A frame's bytes.
pub type Frame = Vec<u8>;

/// The source address of these frames.
pub const SOURCE: [u8; 6] = [0x02, 0xaa, 0, 0, 0, 1];
/// Their destination, which is no port's.
pub const DESTINATION: [u8; 6] = [0x02, 0xbb, 0, 0, 0, 2];

/// `len` bytes that depend on `seed` and do not repeat.
pub fn noise(seed: u32, len: usize) -> Vec<u8> {
    let states = std::iter::successors(Some(seed), |state| {
        Some(state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223))
    });
    states.skip(1).map(|state| (state >> 24) as u8).take(len).collect()
}

/// The start of any frame.
pub fn ethernet() -> PacketBuilderStep<etherparse::Ethernet2Header> {
    PacketBuilder::ethernet2(SOURCE, DESTINATION)
}

/// A UDP frame of `len` bytes, at least 46, that carries `serial`. There are 251 flows.
pub fn numbered(serial: u32, len: usize) -> Frame {
    let flow = (serial % 251) as u8;
    let payload = [&serial.to_be_bytes()[..], &noise(serial, len - 46)].concat();
    let mut frame = Vec::new();
    let network = ethernet().ipv4([198, 51, 100, flow % 16], [203, 0, 113, 9], 64);
    network.udp(1000 + u16::from(flow), 2000).write(&mut frame, &payload).unwrap();
    frame
}

/// The first `count` numbered frames, of `len` bytes each.
pub fn sequence(count: u32, len: usize) -> Vec<Frame> {
    (0..count).map(|serial| numbered(serial, len)).collect()
}

/// Likewise, of lengths from 60 to `longest` in no order.
pub fn mixed(count: u32, longest: usize) -> Vec<Frame> {
    (0..count)
        .map(|serial| numbered(serial, longest - serial as usize * 7919 % (longest - 59)))
        .collect()
}

/// The serial of a numbered frame.
pub fn serial(frame: &[u8]) -> u32 {
    u32::from_be_bytes(frame[42..46].try_into().unwrap())
}

/// `frame` with another outermost tag.
pub fn tagged(frame: &[u8], tag_type: u16, tci: u16) -> Frame {
    [&frame[..12], &tag_type.to_be_bytes(), &tci.to_be_bytes(), &frame[12..]].concat()
}

/// `frame` with another destination.
pub fn addressed(frame: &[u8], destination: [u8; 6]) -> Frame {
    [&destination, &frame[6..]].concat()
}

/// The Toeplitz hash of `input` under Microsoft's key, bit by bit.
pub fn toeplitz(input: &[u8]) -> u32 {
    const KEY: &str =
        "6d5a56da255b0ec24167253d43a38fb0d0ca2bcbae7b30b477cb2da38030f20c6a42b73bbeac01fa";
    let key_bit =
        |bit: usize| u32::from_str_radix(&KEY[bit / 4..=bit / 4], 16).unwrap() >> (3 - bit % 4) & 1;
    let set_bits = (0..8 * input.len()).filter(|bit| input[bit / 8] >> (7 - bit % 8) & 1 == 1);
    set_bits.fold(0, |hash, bit| {
        hash ^ (bit..bit + 32).fold(0, |window, bit| window << 1 | key_bit(bit))
    })
}

/// The queue, of `queues`, that the default table gives a numbered frame when ports are hashed.
pub fn queue_of(frame: &[u8], queues: usize) -> usize {
    toeplitz(&frame[26..38]) as usize % 128 % queues
}
