//! Clamping TCP's maximum segment size.

use super::{Header, Headers, StorageMut, Tcp};
use crate::Flags;
use crate::checksum::{Sum, update};

const END: u8 = 0;
const NO_OPERATION: u8 = 1;
const MSS: u8 = 2;

impl<B: StorageMut> Headers<B> {
    /// Lowers the maximum segment size that a SYN offers to `most`, and keeps the checksum right. Returns whether it
    /// changed anything. For a link, `most` is its MTU less 40 bytes, or less 60 over IPv6.
    #[inline]
    pub fn clamp_mss(&mut self, most: u16) -> bool {
        self.tcp().is_some_and(|tcp| tcp.flags & Tcp::SYN != 0)
            && self.clamp_syn(most) == Some(true)
    }

    fn clamp_syn(&mut self, most: u16) -> Option<bool> {
        let (start, len) = (self.layout.network?.transport?.offset, self.tcp()?.header_len());
        let header = self.bytes.head_mut(Flags::empty()).get_mut(start..start + len)?;
        let (before, mut at, mut has_changed) = (!Sum::of(header).checksum(), Tcp::LEN, false);
        loop {
            at += match &mut header[at.min(len)..] {
                [NO_OPERATION, ..] => 1,
                [MSS, 4, high, low, ..] if u16::from_be_bytes([*high, *low]) > most => {
                    ([*high, *low], has_changed) = (most.to_be_bytes(), true);
                    4
                }
                [kind, len @ 2..=u8::MAX, ..] if *kind != END => usize::from(*len),
                _ => break,
            };
        }
        if has_changed {
            // The whole header is summed, since an option may lie at an odd offset.
            let after = !Sum::of(header).checksum();
            let Tcp { checksum, .. } = Tcp::at_mut(header, 0)?;
            checksum.set(update(checksum.get(), before, after));
        }
        Some(has_changed)
    }
}
