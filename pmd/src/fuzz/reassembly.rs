//! Reassembly, of fragments with any places and any damage.

use std::time::Duration;

use pollmode_fuzz::Input;
use pollmode_testbed::allocations::forbidden;

use crate::driver::Backing;
use crate::header::{Ethernet, Frame, Header, Headers, Layout, ether_type};
use crate::ip::{FragmentPorts, Reassembler};
use crate::{Burst, Caches, checksum};

const BUFFERS: usize = 12;
/// An experiment's, so that the payload may be anything.
const PROTOCOL: u8 = 253;

/// Each byte follows from its datagram and its place there.
fn byte_at(id: u8, place: usize) -> u8 {
    (place % 251) as u8 ^ id
}

fn fragment(input: &mut Input<'_>) -> Vec<u8> {
    let (id, has_more) = (input.below(3) as u8, input.below(3) > 0);
    let (offset, len) =
        (input.pick(&[0, 0, 8, 16, 24, 144, 65_520]), input.pick(&[8, 8, 16, 120, 0, 5]));
    let payload = (offset..offset + len).map(|place| byte_at(id, place));
    let (kind, header) = if input.flag() {
        let [high, low] = ((offset as u16 / 8) | u16::from(has_more) << 13).to_be_bytes();
        (
            ether_type::IPV4,
            vec![
                0x45,
                0,
                0,
                20 + len as u8,
                0,
                id,
                high,
                low,
                9,
                PROTOCOL,
                0,
                0,
                1,
                1,
                1,
                id,
                2,
                2,
                2,
                2,
            ],
        )
    } else {
        let [high, low] = (offset as u16 | u16::from(has_more)).to_be_bytes();
        let fixed = [0x60, 0, 0, 0, 0, 8 + len as u8, 44, 9];
        (ether_type::IPV6, [&fixed[..], &[id; 32], &[PROTOCOL, 0, high, low, 0, 0, 0, id]].concat())
    };
    let padding = std::iter::repeat_n(0xee, input.below(3));
    Frame::ethernet(kind, &header.into_iter().chain(payload).chain(padding).collect::<Vec<_>>())
        .to_vec()
}

#[test]
fn fuzz_reassembly() {
    let (pool, mut caches) = (super::pool(256, 100, Backing::Private), Caches::default());
    let (mut burst, mut ports, mut wholes) = (Burst::new(4), FragmentPorts::new(), 0);
    burst.parse();
    pollmode_fuzz::choices(5000, |input| {
        let mut reassembler = Reassembler::with_limits(BUFFERS, Duration::from_secs(4)).unwrap();
        let (mut now, is_damaged, mut held) = (Duration::ZERO, input.flag(), 0);
        while !input.is_empty() {
            let mut frame = fragment(input);
            if is_damaged {
                let place = Ethernet::LEN + input.below(frame.len() - Ethernet::LEN);
                frame[place] = input.byte();
            }
            if let Some(network) = Layout::parse(&frame).and_then(|layout| layout.network) {
                checksum::fill_ip(&mut frame, &network);
            }
            now += Duration::from_secs((input.below(8) / 7) as u64);
            let _ = Headers::parse(&frame).map(|headers| ports.five_tuple(&headers, 0, now));
            burst.push(caches.of(&pool).alloc_copy(&frame).unwrap()).unwrap();
            forbidden(|| reassembler.reassemble_at(&mut burst, 0, now, |_, _| ()));
            held = reassembler.buffers();
            assert!(held <= BUFFERS);
            for whole in burst.drain().map(|packet| packet.to_vec()).filter(|whole| *whole != frame)
            {
                wholes += 1;
                if !is_damaged {
                    let headers = Headers::parse(&whole).unwrap();
                    let id = headers.ipv4().map_or(whole[22], |ip| ip.source[3]);
                    assert!(
                        !headers.is_fragment()
                            && headers.layout().network.unwrap().end == whole.len()
                    );
                    assert!(
                        (0..)
                            .zip(headers.payload())
                            .all(|(place, &byte)| byte == byte_at(id, place))
                    );
                }
            }
        }
        reassembler.expire(Duration::MAX, |packet, _| held -= packet.segments().count());
        assert_eq!((held, reassembler.buffers()), (0, 0));
    });
    assert!(wholes > 100, "only {wholes} datagrams came together");
}
