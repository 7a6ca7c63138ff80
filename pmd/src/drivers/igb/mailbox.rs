//! A virtual function's mailbox to its physical function (`igbvf/mbx.c`, and `igb_rcv_msg_from_vf` for the other end).

use crate::Result;
use crate::drivers::common::card::{Registers, retry, vf};
use crate::header::MacAddr;

const MESSAGE: usize = 0x0800;
pub(super) const WORDS: usize = 16;
const CONTROL: usize = 0x0c40;
const REQUEST: u32 = 1 << 0;
const ACKNOWLEDGE: u32 = 1 << 1;
const OURS: u32 = 1 << 2;
/// Reading clears this, and the bit that says that a reset is over.
const HAS_MESSAGE: u32 = 1 << 4;
const IS_RESETTING: u32 = 1 << 6;
const WAS_RESET: u32 = 1 << 7;

/// The low half of a message's first word. The next byte qualifies it.
#[derive(Clone, Copy)]
pub(super) enum Kind {
    Reset = 1,
    Address = 2,
    Groups = 3,
    Vlan = 4,
    LongestFrame = 5,
    Promiscuous = 6,
}

/// The high bits of the first word of what the PF sends.
const CLEAR_TO_SEND: u32 = 1 << 29;
const GRANTED: u32 = 1 << 31;
/// The PF sends this unasked, when the link changes and before it resets.
const PING: u32 = 0x100;

pub(super) struct Mailbox {
    registers: Registers,
    /// The bits that were read, and have yet to be acted on.
    latched: u32,
}

impl Mailbox {
    pub(super) fn new(registers: &Registers) -> Self {
        Self { registers: registers.clone(), latched: 0 }
    }

    fn read_control(&mut self) -> u32 {
        let control = self.registers.read(CONTROL);
        self.latched |= control & (HAS_MESSAGE | IS_RESETTING | WAS_RESET);
        control
    }

    /// Whether one of `bits` has been set since the last time.
    fn take(&mut self, bits: u32) -> bool {
        self.read_control();
        let is_set = self.latched & bits != 0;
        self.latched &= !bits;
        is_set
    }

    fn lock(&mut self) -> Option<()> {
        self.registers.write(CONTROL, OURS);
        (self.read_control() & OURS != 0).then_some(())
    }

    fn receive(&mut self) -> Option<[u32; 3]> {
        self.read_control();
        (self.latched & HAS_MESSAGE != 0).then(|| self.lock())??;
        self.latched &= !HAS_MESSAGE;
        let message = [0, 4, 8].map(|offset| self.registers.read(MESSAGE + offset));
        self.registers.write(CONTROL, ACKNOWLEDGE);
        Some(message)
    }

    fn exchange(&mut self, kind: Kind, detail: u8, body: &[u32]) -> Result<[u32; 3]> {
        let mut is_sent = false;
        let attempt = || {
            if !is_sent {
                self.lock()?;
                self.latched &= !HAS_MESSAGE;
                self.registers.write(MESSAGE, kind as u32 | u32::from(detail) << 16);
                self.registers.write_all(MESSAGE + 4, body.iter().copied());
                self.registers.write(CONTROL, REQUEST);
                is_sent = true;
            }
            let answer = self.receive()?;
            // Both ends write the same words, so a ping may have overwritten the request.
            is_sent = answer[0] & 0xffff == kind as u32;
            is_sent.then_some(answer)
        };
        retry("answer", attempt).map_err(|_| vf::no_answer())
    }

    /// Asks the PF, and returns whether it agrees.
    pub(super) fn ask(&mut self, kind: Kind, detail: u8, body: &[u32]) -> Result<bool> {
        self.exchange(kind, detail, body).map(|[first, ..]| first & GRANTED != 0)
    }

    /// Tells the PF that the function was reset, and returns the address that it has for us (`e1000_reset_hw_vf`).
    pub(super) fn greet(&mut self) -> Result<Option<MacAddr>> {
        retry("reset", || (!self.take(IS_RESETTING | WAS_RESET)).then_some(()))
            .map_err(|_| vf::no_answer())?;
        let [first, address @ ..] = self.exchange(Kind::Reset, 0, &[])?;
        let bytes = address.map(u32::to_le_bytes);
        Ok((first & GRANTED != 0)
            .then(|| MacAddr(std::array::from_fn(|nth| bytes.as_flattened()[nth]))))
    }

    /// Whether the PF has forgotten our settings since the greeting.
    pub(super) fn is_forgotten(&mut self) -> bool {
        let ping = self.receive().map(|[first, ..]| first);
        self.take(IS_RESETTING | WAS_RESET)
            || ping.is_some_and(|ping| ping & (PING | CLEAR_TO_SEND) == PING)
    }
}
