//! From BPF programs to graphs of tests, in which the programs share each value that they read and each test of it.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::hash::Hash;

use super::bpf::{A, Comparison, Instruction, Operand, Operation, REGISTERS, X};

/// Paths part where registers differ, so a graph can be far larger than its program. Past this, that is interpreted.
const MOST_NODES: usize = 2048;

/// A position among the values, the tests, or a graph's nodes.
pub(super) type Id = u16;
/// The nodes that every graph has.
pub(super) const REFUSED: Id = 0;
pub(super) const SELECTED: Id = 1;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Value {
    Constant(u32),
    Length,
    Load { size: u8, base: Option<Id>, offset: u32 },
    Computed(Operation, Id, Id),
}

impl Value {
    pub(super) fn operands(self) -> impl Iterator<Item = Id> {
        let operands = match self {
            Self::Load { base, .. } => [base, None],
            Self::Computed(_, left, right) => [Some(left), Some(right)],
            Self::Constant(_) | Self::Length => [None; 2],
        };
        operands.into_iter().flatten()
    }
}

/// A packet that lacks either value is refused.
pub(super) type Test = (Comparison, Id, Id);

#[derive(Clone, Copy, Default)]
pub(super) struct Node {
    pub(super) test: Id,
    /// Where packets go if the test fails, and if it holds.
    pub(super) next: [Id; 2],
}

/// The nodes are at the positions of their ids.
pub(super) struct Graph {
    pub(super) start: Id,
    pub(super) nodes: Vec<Node>,
}

/// Gives equal items one id.
pub(super) struct Interned<T> {
    pub(super) items: Vec<T>,
    ids: HashMap<T, Id>,
}

impl<T: Copy + Eq + Hash> Interned<T> {
    fn id(&mut self, item: T) -> Option<Id> {
        if !self.ids.contains_key(&item) {
            self.ids.insert(item, self.items.len().try_into().ok()?);
            self.items.push(item);
        }
        Some(self.ids[&item])
    }
}

impl<T> Default for Interned<T> {
    fn default() -> Self {
        Self { items: Vec::new(), ids: HashMap::new() }
    }
}

/// Where a path has got to. The order is one in which no path leads back.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Path {
    position: u32,
    unchecked_count: Reverse<usize>,
    /// The values that a packet may lack, and that no test on the path has looked at.
    unchecked: Vec<Id>,
    registers: [Id; REGISTERS],
}

#[derive(Default)]
pub(super) struct Builder {
    pub(super) values: Interned<Value>,
    pub(super) tests: Interned<Test>,
}

impl Builder {
    /// `None` if the program loops, or its graph is too large.
    pub(super) fn add(&mut self, program: &[Instruction]) -> Option<Graph> {
        let (live, zero) = (live_registers(program)?, self.values.id(Value::Constant(0))?);
        let (mut open, mut nodes) = (BTreeMap::new(), Vec::new());
        let mut ids = SELECTED + 1..MOST_NODES as Id;
        let mut reach = |builder: &mut Self, open: &mut BTreeMap<Path, Id>, mut path: Path| {
            builder.run_to_test(program, &mut path)?;
            match program[path.position as usize] {
                Instruction::Return(false) => return Some(REFUSED),
                Instruction::Return(true) if path.unchecked.is_empty() => return Some(SELECTED),
                _ => {}
            }
            // Paths that differ only in what is never read again are one.
            for (register, value) in path.registers.iter_mut().enumerate() {
                if live[path.position as usize] >> register & 1 == 0 {
                    *value = zero;
                }
            }
            path.unchecked_count = Reverse(path.unchecked.len());
            let id = open.get(&path).copied().or_else(|| ids.next())?;
            open.insert(path, id);
            Some(id)
        };
        let first = Path {
            position: 0,
            unchecked_count: Reverse(0),
            unchecked: Vec::new(),
            registers: [zero; REGISTERS],
        };
        let start = reach(self, &mut open, first)?;
        while let Some((mut path, id)) = open.pop_first() {
            let branch = match program[path.position as usize] {
                Instruction::Branch(comparison, operand, targets) => Some((
                    (comparison, path.registers[usize::from(A)], self.operand(operand, &path)?),
                    targets,
                )),
                _ => None,
            };
            let is_tested = |value| {
                branch.is_some_and(|((_, left, right), _)| {
                    self.needs(left, value) || self.needs(right, value)
                })
            };
            let (test, targets) =
                if let Some(nth) = path.unchecked.iter().rposition(|&value| !is_tested(value)) {
                    ((Comparison::AtLeast, path.unchecked.remove(nth), zero), [path.position; 2])
                } else {
                    path.unchecked.clear();
                    branch?
                };
            let [if_false, if_true] =
                targets.map(|position| reach(self, &mut open, Path { position, ..path.clone() }));
            nodes.resize(nodes.len().max(usize::from(id) + 1), Node::default());
            nodes[usize::from(id)] =
                Node { test: self.tests.id(test)?, next: [if_false?, if_true?] };
        }
        Some(Graph { start, nodes })
    }

    /// Follows `path` to its next branch or return.
    fn run_to_test(&mut self, program: &[Instruction], path: &mut Path) -> Option<()> {
        loop {
            let (register, value) = match program[path.position as usize] {
                Instruction::Branch(..) | Instruction::Return(_) => return Some(()),
                Instruction::Jump(target) => {
                    path.position = target;
                    continue;
                }
                Instruction::Move(to, from) => (to, self.operand(from, path)?),
                Instruction::Load { size, base, offset } => {
                    let base = Some(self.operand(base, path)?)
                        .filter(|&base| self.values.items[usize::from(base)] != Value::Constant(0));
                    (
                        A,
                        *path.unchecked.push_mut(self.values.id(Value::Load {
                            size,
                            base,
                            offset,
                        })?),
                    )
                }
                Instruction::HeaderLength(offset) => {
                    let byte = *path.unchecked.push_mut(self.values.id(Value::Load {
                        size: 1,
                        base: None,
                        offset,
                    })?);
                    let [mask, shift] =
                        [15, 2].map(|number| self.values.id(Value::Constant(number)));
                    let words = self.values.id(Value::Computed(Operation::And, byte, mask?))?;
                    (X, self.values.id(Value::Computed(Operation::ShiftLeft, words, shift?))?)
                }
                Instruction::Compute(operation, operand) => {
                    let right = self.operand(operand, path)?;
                    let result = self.values.id(Value::Computed(
                        operation,
                        path.registers[usize::from(A)],
                        right,
                    ))?;
                    path.unchecked.extend(operation.apply(0, 0).is_none().then_some(result));
                    (A, result)
                }
            };
            path.registers[usize::from(register)] = value;
            path.position += 1;
        }
    }

    fn operand(&mut self, operand: Operand, path: &Path) -> Option<Id> {
        match operand {
            Operand::Constant(number) => self.values.id(Value::Constant(number)),
            Operand::Register(register) => Some(path.registers[usize::from(register)]),
            Operand::Length => self.values.id(Value::Length),
        }
    }

    /// Whether `value` is `part`, or is made from it within a few steps. Missing a deeper one only costs a test.
    fn needs(&self, value: Id, part: Id) -> bool {
        let operands = |ids: &Vec<Id>| {
            Some(ids.iter().flat_map(|&id| self.values.items[usize::from(id)].operands()).collect())
        };
        std::iter::successors(Some(vec![value]), operands).take(6).any(|ids| ids.contains(&part))
    }
}

pub(super) fn reads_unset_memory(program: &[Instruction]) -> bool {
    live_registers(program).is_some_and(|live| live[0] & !(1 << A | 1 << X) != 0)
}

/// For each position, a bit for each register that may be read before it is written. `None` if the program loops.
fn live_registers(program: &[Instruction]) -> Option<Vec<u32>> {
    let bit = |operand| if let Operand::Register(register) = operand { 1 << register } else { 0 };
    let mut live = vec![0; program.len()];
    for (at, instruction) in program.iter().enumerate().rev() {
        let after = |target: u32| (target as usize > at).then(|| live[target as usize]);
        let next = |written: u8| Some(after(at as u32 + 1)? & !(1 << written));
        live[at] = match *instruction {
            Instruction::Move(to, from) => next(to)? | bit(from),
            Instruction::Load { base, .. } => next(A)? | bit(base),
            Instruction::HeaderLength(_) => next(X)?,
            Instruction::Compute(_, operand) => next(A)? | 1 << A | bit(operand),
            Instruction::Branch(_, operand, [one, other]) => {
                after(one)? | after(other)? | 1 << A | bit(operand)
            }
            Instruction::Jump(target) => after(target)?,
            Instruction::Return(_) => 0,
        };
    }
    Some(live)
}
