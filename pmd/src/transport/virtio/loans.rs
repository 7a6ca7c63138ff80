//! A driver's record of the chains that the device has, against which all that comes back is checked.

use super::Features;
use super::ring::{Buffer, DriverRing, Used};
use crate::transport::plug::Fault;

/// A chain that has come back.
#[derive(Clone, Copy)]
pub(crate) struct Returned {
    pub(super) id: u16,
    /// What the device claims to have written. `None` stands for all of the chain.
    pub(super) len: Option<u32>,
}

pub(crate) struct Loans<R> {
    pub(crate) ring: R,
    /// By id, the ring's descriptors that a chain has; none unless it is lent.
    widths: Box<[u16]>,
    /// The id that must come back next, if the device promised to keep the order.
    oldest: Option<u16>,
    /// The entry that such a device wrote for a whole batch, until we have got to its id.
    batch: Option<Used>,
}

impl<R: DriverRing> Loans<R> {
    pub(crate) fn new(ring: R, features: Features) -> Self {
        let oldest = features.contains(Features::IN_ORDER).then_some(0);
        Self { widths: vec![0; ring.size().into()].into(), ring, oldest, batch: None }
    }

    /// Offers `buffers` as the chain `id`. Ids are to be taken in the ring's order, one for each buffer.
    #[inline(always)]
    pub(crate) fn lend(&mut self, id: u16, buffers: impl IntoIterator<Item = Buffer>) {
        let mut width = 0;
        for buffer in linked(buffers) {
            self.ring.offer(id, width, buffer);
            width += 1;
        }
        self.widths[usize::from(id)] = width;
    }

    /// Whether anything has come back, or something is wrong.
    #[inline(always)]
    pub(super) fn has_news(&mut self) -> bool {
        self.batch.is_some() || !matches!(self.ring.used(), Ok(None))
    }

    #[inline(always)]
    pub(crate) fn take_back(&mut self) -> Result<Option<Returned>, Fault> {
        let Some(used) =
            self.batch.take().map_or_else(|| self.ring.used(), |batch| Ok(Some(batch)))?
        else {
            return Ok(None);
        };
        if self.widths.get(used.id as usize).is_none_or(|&width| width == 0) {
            return Err("a used id was not lent");
        }
        let mut returned = Returned { id: used.id as u16, len: Some(used.len) };
        if let Some(oldest) = self.oldest.filter(|&oldest| oldest != returned.id) {
            (self.batch, returned) = (Some(used), Returned { id: oldest, len: None });
        }
        let width = std::mem::take(&mut self.widths[usize::from(returned.id)]);
        self.ring.pass(width)?;
        if let Some(oldest) = &mut self.oldest {
            *oldest = oldest.wrapping_add(width) & (self.ring.size() - 1);
        }
        Ok(Some(returned))
    }
}

/// Marks each but the last as having a next.
#[inline(always)]
pub(super) fn linked(buffers: impl IntoIterator<Item = Buffer>) -> impl Iterator<Item = Buffer> {
    let mut buffers = buffers.into_iter().peekable();
    std::iter::from_fn(move || {
        let buffer = buffers.next()?;
        Some(Buffer { flags: buffer.flags | buffers.peek().map_or(0, |_| Buffer::NEXT), ..buffer })
    })
}
