//! Classic BPF, and its interpreter for one packet.

/// The registers: the accumulator, the index, and 16 words of memory.
pub(super) const REGISTERS: usize = 18;
pub(super) const A: u8 = 0;
pub(super) const X: u8 = 1;
const MEMORY: u32 = 2;
/// Linux reads its own metadata for an offset from here on.
const ANCILLARY: u32 = 0xffff_f000;

/// `struct bpf_insn`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Encoded {
    code: u16,
    if_true: u8,
    if_false: u8,
    k: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Operand {
    Constant(u32),
    Register(u8),
    /// The packet's length on the wire.
    Length,
}

/// Jumps name positions in the program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Instruction {
    Move(u8, Operand),
    /// Reads `size` bytes into A, from `offset` beyond `base`.
    Load {
        size: u8,
        base: Operand,
        offset: u32,
    },
    /// Sets X to the length of the IPv4 header at this offset.
    HeaderLength(u32),
    /// Changes A.
    Compute(Operation, Operand),
    Branch(Comparison, Operand, [u32; 2]),
    Jump(u32),
    Return(bool),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Operation {
    Add,
    Subtract,
    Multiply,
    Divide,
    Or,
    And,
    ShiftLeft,
    ShiftRight,
    Remainder,
    Xor,
}

impl Operation {
    /// `None` refuses the packet.
    #[inline(always)]
    pub(super) fn apply(self, left: u32, right: u32) -> Option<u32> {
        Some(match self {
            Self::Add => left.wrapping_add(right),
            Self::Subtract => left.wrapping_sub(right),
            Self::Multiply => left.wrapping_mul(right),
            Self::Divide => left.checked_div(right)?,
            Self::Or => left | right,
            Self::And => left & right,
            Self::ShiftLeft => left.unbounded_shl(right),
            Self::ShiftRight => left.unbounded_shr(right),
            Self::Remainder => left.checked_rem(right)?,
            Self::Xor => left ^ right,
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Comparison {
    Equal,
    Greater,
    AtLeast,
    SharesBits,
}

impl Comparison {
    fn holds(self, left: u32, right: u32) -> bool {
        match self {
            Self::Equal => left == right,
            Self::Greater => left > right,
            Self::AtLeast => left >= right,
            Self::SharesBits => left & right != 0,
        }
    }
}

/// `None` if the program reads more than a frame has, or is not one that libpcap's compiler makes.
pub(super) fn decode(program: &[Encoded]) -> Option<Vec<Instruction>> {
    use Instruction::{Branch, Compute, HeaderLength, Jump, Load, Move, Return};
    use Operand::{Constant, Length, Register};
    let decode = |(at, &Encoded { code, if_true, if_false, k }): (u32, &Encoded)| {
        // A jump back has a distance that wraps.
        let target = |distance: u32| {
            Some((at + 1).wrapping_add(distance)).filter(|&to| (to as usize) < program.len())
        };
        let word = || (k < 16).then(|| (MEMORY + k) as u8);
        let (operand, size) =
            (if code & 8 == 0 { Constant(k) } else { Register(X) }, 4 >> (code >> 3 & 3));
        Some(match code {
            0x00 | 0x01 => Move(code as u8, Constant(k)),
            0x60 | 0x61 => Move(code as u8 & 1, Register(word()?)),
            0x80 | 0x81 => Move(code as u8 & 1, Length),
            0x02 | 0x03 => Move(word()?, Register(code as u8 & 1)),
            0x07 => Move(X, Register(A)),
            0x87 => Move(A, Register(X)),
            0x20 | 0x28 | 0x30 if k < ANCILLARY => Load { size, base: Constant(0), offset: k },
            0x40 | 0x48 | 0x50 => Load { size, base: Register(X), offset: k },
            0xb1 => HeaderLength(k),
            0x84 => Compute(Operation::Multiply, Constant(u32::MAX)),
            0x05 => Jump(target(k)?),
            0x06 => Return(k != 0),
            _ if code & 7 == 4 => Compute(operation(code >> 4)?, operand),
            _ if code & 7 == 5 => {
                let all = [
                    Comparison::Equal,
                    Comparison::Greater,
                    Comparison::AtLeast,
                    Comparison::SharesBits,
                ];
                let comparison = *all.get(usize::from(code >> 4).checked_sub(1)?)?;
                Branch(comparison, operand, [target(if_false.into())?, target(if_true.into())?])
            }
            _ => return None,
        })
    };
    let decoded: Vec<_> = (0..).zip(program).map(decode).collect::<Option<_>>()?;
    matches!(decoded.last()?, Return(_)).then_some(decoded)
}

fn operation(number: u16) -> Option<Operation> {
    use Operation::{
        Add, And, Divide, Multiply, Or, Remainder, ShiftLeft, ShiftRight, Subtract, Xor,
    };
    match number {
        9 => Some(Remainder),
        10 => Some(Xor),
        _ => [Add, Subtract, Multiply, Divide, Or, And, ShiftLeft, ShiftRight]
            .get(usize::from(number))
            .copied(),
    }
}

/// Whether `program` selects the packet whose bytes `read` copies out. As in libpcap, reading past its end refuses it.
pub(super) fn run(
    program: &[Instruction],
    wire_len: usize,
    read: impl Fn(usize, &mut [u8]) -> Option<()>,
) -> bool {
    let load = |at: u32, size: u8| {
        let mut bytes = [0; 4];
        read(at as usize, &mut bytes[4 - usize::from(size)..]).map(|()| u32::from_be_bytes(bytes))
    };
    let verdict = || {
        let (mut registers, mut next) = ([0; REGISTERS], 0);
        // Only `protochain` loops. libpcap's step over an authentication header can stand still, for ever.
        let mut loops_left = wire_len;
        loop {
            let value = |operand| match operand {
                Operand::Constant(value) => value,
                Operand::Register(register) => registers[usize::from(register)],
                Operand::Length => wire_len as u32,
            };
            let (instruction, a) = (program[next as usize], registers[usize::from(A)]);
            let here = next;
            next += 1;
            match instruction {
                Instruction::Move(to, from) => registers[usize::from(to)] = value(from),
                Instruction::Load { size, base, offset } => {
                    registers[usize::from(A)] = load(value(base).checked_add(offset)?, size)?;
                }
                Instruction::HeaderLength(offset) => {
                    registers[usize::from(X)] = (load(offset, 1)? & 15) * 4;
                }
                Instruction::Compute(operation, operand) => {
                    registers[usize::from(A)] = operation.apply(a, value(operand))?;
                }
                Instruction::Branch(comparison, operand, targets) => {
                    next = targets[usize::from(comparison.holds(a, value(operand)))];
                }
                Instruction::Jump(target) => next = target,
                Instruction::Return(passes) => return Some(passes),
            }
            loops_left = loops_left.checked_sub((next <= here).into())?;
        }
    };
    verdict() == Some(true)
}
