//! Our ends of a connection's rings, whichever way they move frames.

use super::lending::{LendingReader, LendingWriter};
use super::reader::CopyingReader;
use super::ring::Ring;
use super::writer::CopyingWriter;
use crate::driver::Ledger;
use crate::transport::frame::Mtu;
use crate::transport::interrupt::Interrupts;
use crate::transport::plug::{Fault, Reader, Writer};
use crate::{Burst, Caches, Pool, Sleeper};

/// What the started port brings to a handshake.
pub(super) struct Terms {
    pub(super) pool: Pool,
    pub(super) mtu: Mtu,
    pub(super) receives: bool,
}

/// What a handshake yields.
pub(super) struct Ends {
    pub(super) readers: Vec<Inbound>,
    pub(super) writers: Vec<Outbound>,
    pub(super) interrupts: Interrupts,
    /// Whether frames stay as they are after the peer has left. A zero-copy client reuses its buffers.
    pub(super) frames_outlast_peer: bool,
}

pub(super) enum Inbound {
    Copying(CopyingReader),
    Lending(LendingReader),
}

pub(super) enum Outbound {
    Copying(CopyingWriter),
    Lending(LendingWriter),
}

macro_rules! either {
    ($end:expr, $inner:ident => $call:expr) => {
        match $end {
            Self::Copying($inner) => $call,
            Self::Lending($inner) => $call,
        }
    };
}

impl Reader for Inbound {
    #[inline(always)]
    fn read(
        &mut self,
        burst: &mut Burst,
        caches: &mut Caches,
        ledger: &Ledger,
    ) -> Result<(), Fault> {
        either!(self, reader => reader.read(burst, caches, ledger))
    }

    fn arm(&mut self, sleeper: &mut Sleeper) {
        either!(self, reader => reader.arm(sleeper));
    }

    fn unread(&self) -> usize {
        either!(self, reader => reader.unread())
    }
}

impl Outbound {
    pub(super) fn ring(&self) -> &Ring {
        either!(self, writer => &writer.ring)
    }
}

impl Writer for Outbound {
    #[inline(always)]
    fn write(
        &mut self,
        burst: &mut Burst,
        caches: &mut Caches,
        ledger: &Ledger,
    ) -> Result<(), Fault> {
        either!(self, writer => writer.write(burst, caches, ledger))
    }

    fn reap(&mut self, caches: &mut Caches) -> Result<u16, Fault> {
        either!(self, writer => writer.reap(caches))
    }
}
