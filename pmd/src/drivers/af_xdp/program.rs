//! The XDP program. It sends each frame to the socket of its queue, or to the kernel if there is none.
//!
//! For an isolated port it first gathers the same key as the software matcher does, and leaves to the
//! kernel what no pattern asks for.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use pollmode_rss::flow::key::{self, at, has};

use super::assembler::Operation::{Add, And, Move, Or, ShiftLeft};
use super::assembler::Test::{Above, Below, Differs, Equal, SharesBits};
use super::assembler::Width::{Byte, Double, Half, Word};
use super::assembler::{Assembler, Instruction, Label, Register};
use super::bpf::SocketMap;
use crate::flow::Masked;
use crate::header::{Ethernet, Header, Ipv4, Ipv6, Vlan, ether_type, protocol};

/// Each frame is compared with the patterns one by one, and the kernel's verifier limits a program's size.
pub(super) const MAX_PATTERNS: usize = 256;
const MAX_EXTENSIONS: usize = 3;

const PASS: u32 = 2;
const REDIRECT_MAP: u32 = 51;
const LOAD_BYTES: u32 = 189;
const QUEUE_FIELD: i16 = 16;
/// A bit of [`has`] that no pattern looks at.
const IS_FRAGMENT: u32 = 1 << 7;

const RESULT: Register = Register(0);
const ARGUMENTS: [Register; 4] = [Register(1), Register(2), Register(3), Register(4)];
const VALUE: Register = ARGUMENTS[1];
/// These survive a call.
const CONTEXT: Register = Register(6);
const OFFSET: Register = Register(7);
const PARTS: Register = Register(8);
const NEXT_HEADER: Register = Register(9);

/// The stack has the key, and below it room for one IP header.
const KEY: i16 = -(key::LEN as u16).cast_signed();
const HEADER: i16 = KEY - (Ipv6::LEN as u16).cast_signed();

/// The queues of an isolated port, and the patterns of each rule that takes frames from them.
#[derive(Clone)]
pub(super) struct IsolatedPort {
    pub(super) queues: Range<u32>,
    pub(super) rules: Vec<Arc<[Masked]>>,
}

/// By their first queue.
pub(super) type IsolatedPorts = BTreeMap<u32, IsolatedPort>;

pub(super) fn assemble(map: &SocketMap, isolated: &IsolatedPorts) -> Vec<Instruction> {
    let mut code = Assembler::default();
    let [redirect, pass] = [code.label(), code.label()];
    code.copy_pointer(CONTEXT, ARGUMENTS[0]);
    if !isolated.is_empty() {
        gather_key(&mut code, pass);
    }
    for IsolatedPort { queues, rules } in isolated.values() {
        let other_port = code.label();
        code.load_field(VALUE, CONTEXT, QUEUE_FIELD);
        code.jump_if(VALUE, Below, queues.start, other_port);
        code.jump_if(VALUE, Above, queues.end - 1, other_port);
        for pattern in rules.iter().flat_map(|rule| rule.iter()) {
            compare(&mut code, pattern, redirect);
        }
        code.jump(pass);
        code.place(other_port);
    }
    code.place(redirect);
    code.point_at_map(ARGUMENTS[0], map.number());
    code.load_field(ARGUMENTS[1], CONTEXT, QUEUE_FIELD);
    code.compute(Move, ARGUMENTS[2], PASS);
    code.call(REDIRECT_MAP);
    code.exit();
    // The verifier refuses unreachable code.
    if !isolated.is_empty() {
        code.place(pass);
        code.compute(Move, RESULT, PASS);
        code.exit();
    }
    code.finish()
}

fn compare(code: &mut Assembler, pattern: &Masked, matched: Label) {
    let ([value, mask], unmatched) = (key::value_and_mask(pattern), code.label());
    let word = |bytes: &[u8; key::LEN], nth: usize| u32::from_ne_bytes(bytes.as_chunks().0[nth]);
    // The first is compared even under an empty mask, so that what follows can be reached.
    for nth in (0..key::LEN / 4).filter(|&nth| nth == 0 || word(&mask, nth) != 0) {
        code.load(Word, VALUE, in_key(4 * nth));
        code.compute(And, VALUE, word(&mask, nth));
        code.jump_if(VALUE, Differs, word(&value, nth), unmatched);
    }
    code.jump(matched);
    code.place(unmatched);
}

fn gather_key(code: &mut Assembler, runt: Label) {
    let [network, ipv6, ports, done] = [(); 4].map(|()| code.label());
    for offset in (HEADER..0).step_by(8) {
        code.store(Double, offset, 0);
    }
    code.compute(Move, OFFSET, 0);
    code.compute(Move, PARTS, 0);
    fetch(code, KEY, Ethernet::LEN, runt);
    code.compute(Add, OFFSET, Ethernet::LEN as u32);
    code.load(Half, NEXT_HEADER, in_key(at::ETH_TYPE));
    for (tag, part) in [(at::TAG, has::TAG), (at::INNER_TAG, has::INNER_TAG)] {
        let tags = [ether_type::VLAN, ether_type::QINQ, ether_type::LEGACY_QINQ];
        unless_among(code, NEXT_HEADER, tags.map(wire), network);
        fetch(code, in_key(tag), Vlan::LEN, done);
        code.compute(Add, OFFSET, Vlan::LEN as u32);
        code.compute(Or, PARTS, u32::from(part));
        code.load(Half, NEXT_HEADER, in_key(tag + 2));
    }
    code.place(network);
    code.jump_if(NEXT_HEADER, Equal, wire(ether_type::IPV6), ipv6);
    code.jump_if(NEXT_HEADER, Differs, wire(ether_type::IPV4), done);
    gather_ipv4(code, ports, done);
    code.jump(ports);
    code.place(ipv6);
    gather_ipv6(code, ports, done);

    code.place(ports);
    unless_among(code, NEXT_HEADER, [protocol::TCP, protocol::UDP].map(u32::from), done);
    fetch(code, in_key(at::PORTS), 4, done);
    code.compute(Or, PARTS, u32::from(has::ANY_PORTS));
    code.jump_if(PARTS, SharesBits, IS_FRAGMENT, done);
    code.compute(Or, PARTS, u32::from(has::PORTS));
    code.place(done);
    code.store(Byte, in_key(at::HAS), PARTS);
}

fn gather_ipv4(code: &mut Assembler, ports: Label, done: Label) {
    fetch(code, HEADER, Ipv4::LEN, done);
    code.load(Byte, VALUE, HEADER);
    code.jump_if(VALUE, Below, 0x45, done);
    code.jump_if(VALUE, Above, 0x4f, done);
    code.compute(And, VALUE, 0x0f);
    code.compute(ShiftLeft, VALUE, 2);
    code.compute(Add, OFFSET, VALUE);
    code.compute(Or, PARTS, u32::from(has::IPV4));
    keep_addresses(code, 12..20);
    for (from, to) in [(1, at::TOS), (8, at::TTL)] {
        code.load(Byte, VALUE, HEADER + from);
        code.store(Byte, in_key(to), VALUE);
    }
    keep_protocol(code, 9);
    code.load(Half, VALUE, HEADER + 6);
    code.jump_if(VALUE, SharesBits, wire(0x1fff), done);
    code.compute(And, VALUE, wire(0x2000));
    code.jump_if(VALUE, Equal, 0, ports);
    code.compute(Or, PARTS, IS_FRAGMENT);
}

fn gather_ipv6(code: &mut Assembler, ports: Label, done: Label) {
    use protocol::{AUTHENTICATION, DESTINATION_OPTIONS, FRAGMENT, HOP_BY_HOP, ROUTING};

    fetch(code, HEADER, Ipv6::LEN, done);
    code.load(Byte, VALUE, HEADER);
    code.compute(And, VALUE, 0xf0);
    code.jump_if(VALUE, Differs, 0x60, done);
    code.compute(Add, OFFSET, Ipv6::LEN as u32);
    code.compute(Or, PARTS, u32::from(has::IPV6));
    keep_addresses(code, 8..40);
    keep_protocol(code, 6);
    for _ in 0..MAX_EXTENSIONS {
        let [fragment, authentication, next] = [(); 3].map(|()| code.label());
        let extensions = [HOP_BY_HOP, ROUTING, FRAGMENT, AUTHENTICATION, DESTINATION_OPTIONS];
        unless_among(code, NEXT_HEADER, extensions.map(u32::from), ports);
        fetch(code, HEADER, 4, done);
        code.compute(Move, RESULT, NEXT_HEADER);
        keep_protocol(code, 0);
        code.compute(Add, OFFSET, 8);
        code.jump_if(RESULT, Equal, FRAGMENT.into(), fragment);
        // The length counts what follows the first eight bytes: in units of 8 bytes, or of 4 in an authentication
        // header.
        code.load(Byte, VALUE, HEADER + 1);
        code.jump_if(RESULT, Equal, AUTHENTICATION.into(), authentication);
        code.compute(ShiftLeft, VALUE, 1);
        code.place(authentication);
        code.compute(ShiftLeft, VALUE, 2);
        code.compute(Add, OFFSET, VALUE);
        code.jump(next);

        code.place(fragment);
        code.load(Half, VALUE, HEADER + 2);
        code.jump_if(VALUE, SharesBits, wire(0xfff8), done);
        code.compute(And, VALUE, wire(1));
        code.jump_if(VALUE, Equal, 0, next);
        code.compute(Or, PARTS, IS_FRAGMENT);
        code.place(next);
    }
}

fn keep_addresses(code: &mut Assembler, bytes: Range<i16>) {
    for (from, to) in bytes.step_by(4).zip((at::ADDRESSES..).step_by(4)) {
        code.load(Word, VALUE, HEADER + from);
        code.store(Word, in_key(to), VALUE);
    }
}

fn keep_protocol(code: &mut Assembler, field: i16) {
    code.load(Byte, NEXT_HEADER, HEADER + field);
    code.store(Byte, in_key(at::PROTOCOL), NEXT_HEADER);
}

/// Copies `len` bytes from the frame's `OFFSET` to the stack.
fn fetch(code: &mut Assembler, place: i16, len: usize, too_short: Label) {
    code.copy_pointer(ARGUMENTS[0], CONTEXT);
    code.compute(Move, ARGUMENTS[1], OFFSET);
    code.point_at_stack(ARGUMENTS[2], place);
    code.compute(Move, ARGUMENTS[3], len as u32);
    code.call(LOAD_BYTES);
    code.jump_if(RESULT, Differs, 0, too_short);
}

fn unless_among<const N: usize>(
    code: &mut Assembler,
    register: Register,
    numbers: [u32; N],
    otherwise: Label,
) {
    let found = code.label();
    for number in numbers {
        code.jump_if(register, Equal, number, found);
    }
    code.jump(otherwise);
    code.place(found);
}

fn in_key(offset: usize) -> i16 {
    KEY + (offset as u16).cast_signed()
}

/// `number` as a native load of two bytes in network order gives it.
fn wire(number: u16) -> u32 {
    number.to_be().into()
}
