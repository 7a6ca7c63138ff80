//! A card's 32-bit registers, and waiting for the card.

use std::time::{Duration, Instant};

use crate::driver::vfio::{Bar, Register};
use crate::{Error, Result};

/// The longest that a card may take over any step.
const PATIENCE: Duration = Duration::from_secs(1);

/// Says that the card did not do `what`.
pub(crate) fn failure(what: &str) -> Error {
    Error::runtime(format!("the card did not {what}"))
        .with_remedy("see whether Linux's driver can start it, and look at `dmesg`")
}

/// Repeats `attempt` until it succeeds, or the card has had its time to do `what`.
pub(crate) fn retry<T>(what: &str, attempt: impl FnMut() -> Option<T>) -> Result<T> {
    retry_for(PATIENCE, attempt).ok_or_else(|| failure(what))
}

/// Repeats `attempt` until it succeeds. The last try begins after `limit`, so a pause of this thread fails nothing.
pub(crate) fn retry_for<T>(limit: Duration, mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
    let start = Instant::now();
    loop {
        let is_last = start.elapsed() >= limit;
        match attempt() {
            None if !is_last => std::thread::sleep(Duration::from_micros(100)),
            outcome => return outcome,
        }
    }
}

#[derive(Clone)]
pub(crate) struct Registers(Bar);

impl Registers {
    /// Every register that will be used is below `end`.
    pub(crate) fn new(bar: Bar, end: usize) -> Result<Self> {
        bar.register::<u32>(end - 4)?;
        Ok(Self(bar))
    }

    /// One register, for a queue to keep.
    pub(crate) fn at(&self, offset: usize) -> Register<u32> {
        self.0.register(offset).expect("the BAR has room for every register")
    }

    pub(crate) fn read(&self, offset: usize) -> u32 {
        self.at(offset).read()
    }

    pub(crate) fn write(&self, offset: usize, value: u32) {
        self.at(offset).write(value);
    }

    /// Gives the bits of `mask` the values that they have in `bits`.
    pub(crate) fn update(&self, offset: usize, mask: u32, bits: u32) {
        self.write(offset, self.read(offset) & !mask | bits);
    }

    pub(crate) fn write_all(&self, offset: usize, words: impl IntoIterator<Item = u32>) {
        (offset..).step_by(4).zip(words).for_each(|(offset, word)| self.write(offset, word));
    }

    /// Waits until the bits of `mask` are `bits`, which shows that the card has done `what`.
    pub(crate) fn wait(&self, offset: usize, (mask, bits): (u32, u32), what: &str) -> Result<u32> {
        retry(what, || Some(self.read(offset)).filter(|value| value & mask == bits))
    }
}
