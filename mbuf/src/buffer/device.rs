//! For drivers whose device writes straight into buffers. `pollmode` does not export this.
#![expect(unsafe_code, reason = "sets a buffer's extent without checking it, on the driver's word")]

use std::slice;

use super::meta::State;
use super::{Burst, Cache, Mbuf, Tally};

/// A free buffer, to lend to a device. Its metadata is not written until it has been filled.
#[repr(transparent)]
pub struct Blank(Mbuf);

impl Blank {
    /// Takes one from `cache`.
    #[inline]
    pub fn take(cache: &mut Cache) -> Option<Self> {
        cache.stock(1).pop().map(Self)
    }

    /// The address of its first byte, where the headroom begins.
    #[inline]
    pub fn address(&self) -> usize {
        self.0.meta().buffer.as_ptr().expose_provenance()
    }

    /// The packet that the device has put at `offset`.
    ///
    /// # Safety
    /// `offset + len` is at most the size of the buffer, and the device has let go of it.
    #[inline]
    pub unsafe fn filled(mut self, offset: u16, len: u16) -> Mbuf {
        self.0.meta_mut().state = State::new(offset, len);
        self.0
    }
}

/// Gives `swap` each of `count` blanks with its number, and appends the packets that it returns.
/// Does nothing, and returns false, unless the cache has that many and the burst has room.
#[inline(always)]
pub fn exchange(
    cache: &mut Cache,
    burst: &mut Burst,
    count: usize,
    mut swap: impl FnMut(usize, Blank) -> Mbuf,
) -> bool {
    let (stack, spare) = (cache.stock(count), burst.spare(count));
    if stack.len() < count || spare.len() != count {
        return false;
    }
    let (kept, mut added) = (stack.len() - count, Tally::default());
    // SAFETY: the stack forgets its top `count` buffers first, so each is read once, or leaks if
    // `swap` panics. As many spare slots are written before they are committed.
    unsafe {
        stack.set_len(kept);
        let blanks = stack.as_ptr().add(kept).cast::<Blank>();
        for (nth, slot) in spare[..count].iter_mut().enumerate() {
            let packet = swap(nth, blanks.add(nth).read());
            added.bytes += packet.data().len();
            added.flags |= packet.flags();
            slot.write(packet);
        }
        let chained = added.flags.contains(super::Flags::CHAINED);
        burst.commit(count, if chained { Tally::UNKNOWN } else { added });
    }
    true
}

/// The bytes before the packet, where a device may have left a header of its own.
pub fn headroom(packet: &Mbuf) -> &[u8] {
    // SAFETY: they are the start of the buffer, which is initialised and which the packet owns.
    unsafe { slice::from_raw_parts(packet.meta().buffer.as_ptr(), packet.headroom()) }
}
