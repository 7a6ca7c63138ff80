//! A zstd frame that can be added to, and is whole after each addition.
//!
//! A file is one frame, since Wireshark 4.0 misreads most files of several. It consists of pieces: some blocks
//! that need no earlier ones, and then an empty block. That is marked as the frame's last until the next piece
//! comes. The layout of blocks is in section 3.1.1 of RFC 8878.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::unix::fs::FileExt;
use std::panic::catch_unwind;

use ruzstd::decoding::FrameDecoder;
use ruzstd::encoding::{CompressionLevel, compress_to_vec};

/// It declares no length and no checksum, and a window of 512 KiB, which is longer than any piece.
pub(super) const FRAME_HEADER: [u8; 6] = [0x28, 0xb5, 0x2f, 0xfd, 0, 0x48];
const LONGEST_BLOCK: usize = 128 << 10;
/// The bit of a block's header that ends the frame.
const LAST: u8 = 1;
/// The bits that say how a block is encoded. None is set if it is stored, and both are reserved.
const KIND: u8 = 6;
const END: [u8; 3] = [LAST, 0, 0];
/// Text that leaves a decoder with other recent offsets than those that it starts with.
const PRIMER: &[u8] = b"0123456789abcdef-0123456789abcdef+ghijklmnopqrstuvw=ghijklmnopqrstuvw/ABCDEFGHIJKLMNOPQRS:ABCDEFGHIJKLMNOPQRS.";

/// The start of a file, with its `header` stored as it is, so that a repair can tell whose file it is.
pub(super) fn first_piece(header: &[u8]) -> Vec<u8> {
    [&FRAME_HEADER[..], &store(header), &END].concat()
}

/// The piece that holds `plain`.
///
/// Whoever sends packets chooses the compressor's input, and a capture may not be read for weeks. So a piece is
/// decoded, after another, before it is trusted. If that fails, the bytes are stored as they are.
pub(super) fn piece(plain: &[u8]) -> Vec<u8> {
    let checked = catch_unwind(|| {
        let (blocks, mut decoded) =
            (compress(plain)?, Vec::with_capacity(PRIMER.len() + plain.len()));
        let frame = [&FRAME_HEADER[..], &compress(PRIMER)?, &blocks, &END].concat();
        FrameDecoder::new().decode_all_to_vec(&frame, &mut decoded).ok()?;
        (decoded.strip_prefix(PRIMER)? == plain).then_some(blocks)
    });
    let mut piece = checked.ok().flatten().unwrap_or_else(|| store(plain));
    piece.extend(END);
    piece
}

/// The blocks of `plain`, of which none is empty or the last.
fn compress(plain: &[u8]) -> Option<Vec<u8>> {
    let frame = compress_to_vec(plain, CompressionLevel::Fastest);
    let (mut rest, mut blocks) =
        (frame.get(FRAME_HEADER.len()..)?, Vec::with_capacity(frame.len()));
    loop {
        let header @ [low, middle, high] = *rest.split_off(..END.len())?.first_chunk()?;
        let body = rest.split_off(..body_len(header) as usize)?;
        if !body.is_empty() {
            blocks.extend([low & !LAST, middle, high]);
            blocks.extend_from_slice(body);
        }
        if low & LAST != 0 {
            return Some(blocks);
        }
    }
}

fn store(plain: &[u8]) -> Vec<u8> {
    let block = |bytes: &[u8]| [&((bytes.len() as u32) << 3).to_le_bytes()[..3], bytes].concat();
    plain.chunks(LONGEST_BLOCK).flat_map(block).collect()
}

fn body_len([low, middle, high]: [u8; 3]) -> u32 {
    const RUN_LENGTH: u8 = 2;
    if low & KIND == RUN_LENGTH { 1 } else { u32::from_le_bytes([low, middle, high, 0]) >> 3 }
}

/// Says whether the frame ends with the piece that ends at `offset`.
pub(super) fn mark_end(file: &File, offset: u64, is_end: bool) -> io::Result<()> {
    file.write_all_at(&[if is_end { LAST } else { 0 }], offset - END.len() as u64)
}

/// What there is of the plain bytes at the `start` of a file, if that begins as [`first_piece`] does.
pub(super) fn stored_start(start: &[u8]) -> Option<&[u8]> {
    let is_stored = start.get(FRAME_HEADER.len()).is_none_or(|low| low & (LAST | KIND) == 0);
    (is_stored && start.iter().zip(&FRAME_HEADER).all(|(one, other)| one == other))
        .then(|| start.get(FRAME_HEADER.len() + END.len()..).unwrap_or_default())
}

/// Passes over a piece, and returns its length, or `None` if something else is there. Only zeros follow the next
/// `left` bytes.
pub(super) fn skip_piece(
    input: &mut (impl Read + Seek),
    is_first: bool,
    left: u64,
) -> io::Result<Option<u64>> {
    let (mut header, start) = (END, if is_first { FRAME_HEADER.len() as u64 } else { 0 });
    input.seek_relative(start.cast_signed())?;
    let mut len = start;
    loop {
        input.read_exact(&mut header)?;
        let (is_empty, body) = (len == start, body_len(header));
        len += END.len() as u64 + u64::from(body);
        match header {
            END => return Ok((!is_empty && len >= left).then_some(len)),
            [0, 0, 0] => return Ok((!is_empty).then_some(len)),
            [low, ..] if low & LAST != 0 || low & KIND == KIND => return Ok(None),
            _ if body as usize > LONGEST_BLOCK => return Ok(None),
            _ => input.seek_relative(body.into())?,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn compressed_and_stored_pieces_make_one_frame() {
        let plain: Vec<u8> = (0..2 * LONGEST_BLOCK).map(|nth| (nth % 1000 / 7) as u8).collect();
        let (last, mut decoded) = (piece(&plain), Vec::with_capacity(2 * plain.len()));
        assert!(last.len() < plain.len() / 10 && compress(PRIMER).unwrap().len() < PRIMER.len());
        let frame = [&FRAME_HEADER[..], &store(&plain), &[0; 3], &last].concat();
        FrameDecoder::new().decode_all_to_vec(&frame, &mut decoded).unwrap();
        assert!(decoded == plain.repeat(2));
    }
}
