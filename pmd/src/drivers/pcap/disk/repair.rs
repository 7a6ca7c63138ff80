//! Cutting a file whose writer was killed back to its last whole record.
//!
//! A name proves nothing, so a file is changed only if it begins as ours do, and all of it is whole pieces, then
//! the start of one more, then the zeros that a loss of power can leave.

use std::fs::{self, File, TryLockError};
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use pcap_file::pcapng::blocks::{
    ENHANCED_PACKET_BLOCK, INTERFACE_DESCRIPTION_BLOCK, INTERFACE_STATISTIC_BLOCK,
    SECTION_HEADER_BLOCK,
};

use super::encoding::{Encoding, Format};
use super::zstd;
use crate::drivers::pcap::record_format::{LONGEST_RECORD, RECORD_HEADER};

/// More than any one write.
const LONGEST_PIECE: u64 = 2 * LONGEST_RECORD as u64;
const PCAP_HEADER: u64 = 24;

/// Returns the file and how many bytes were cut off, or removes it if it has no packets. A file that is not what
/// its name says, is damaged or is in use is an error, and is left as it is.
pub(super) fn cut_to_whole_records(
    path: &Path,
    encoding: Encoding,
) -> io::Result<Option<(File, u64)>> {
    let file = File::options().read(true).write(true).custom_flags(libc::O_NOFOLLOW).open(path)?;
    if let Err(TryLockError::WouldBlock) = file.try_lock() {
        return Err(io::Error::other("another process or port is using it"));
    }
    let len = file.metadata()?.len();
    let Some(whole) = whole_len(&mut BufReader::with_capacity(1 << 16, &file), encoding)? else {
        return fs::remove_file(path).map(|()| None);
    };
    file.set_len(whole)?;
    if encoding.is_zstd {
        zstd::mark_end(&file, whole, true)?;
    }
    // Closing would not unlock it while a child that is being started has a copy of the descriptor.
    let _ = file.unlock();
    Ok(Some((file, len - whole)))
}

/// Where the last whole record ends, if there is one.
fn whole_len(input: &mut (impl Read + Seek), encoding: Encoding) -> io::Result<Option<u64>> {
    let len = input.seek(SeekFrom::End(0))?;
    let zeros_from = start_of_last_zeros(input, len)?;
    if !begins_as_ours(input, encoding)? {
        return Err(io::Error::other("it is not one of our captures"));
    }
    let (mut whole, mut pieces) = (0, 0);
    while whole < zeros_from {
        let piece = match (encoding.is_zstd, encoding.format) {
            (true, _) => zstd::skip_piece(input, pieces == 0, zeros_from - whole),
            (false, Format::Pcap) => skip_record(input, pieces == 0),
            (false, Format::Pcapng) => skip_block(input, pieces, zeros_from - whole),
        };
        let is_torn = match piece {
            Ok(Some(piece)) if whole + piece <= len => {
                (whole, pieces) = (whole + piece, pieces + 1);
                continue;
            }
            Ok(Some(_)) => true,
            Ok(None) => false,
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => true,
            Err(error) => return Err(error),
        };
        if !is_torn || zeros_from - whole > LONGEST_PIECE {
            return Err(io::Error::other(format!("it is damaged after {whole} bytes")));
        }
        break;
    }
    let headers = if encoding.format == Format::Pcapng && !encoding.is_zstd { 2 } else { 1 };
    Ok((pieces > headers).then_some(whole))
}

fn start_of_last_zeros(input: &mut (impl Read + Seek), mut end: u64) -> io::Result<u64> {
    let mut buffer = [0; 4096];
    while end > 0 {
        let start = input.seek(SeekFrom::Start(end.saturating_sub(buffer.len() as u64)))?;
        let chunk = &mut buffer[..(end - start) as usize];
        input.read_exact(chunk)?;
        if let Some(last) = chunk.iter().rposition(|&byte| byte != 0) {
            return Ok(start + last as u64 + 1);
        }
        end = start;
    }
    Ok(0)
}

/// Compares as much as there is of the bytes that no setting changes. Other tools' pcapng has options among them.
fn begins_as_ours(input: &mut (impl Read + Seek), encoding: Encoding) -> io::Result<bool> {
    let (ours, mut start) = (encoding.format.header(0)?, Vec::new());
    input.rewind()?;
    input.by_ref().take(64).read_to_end(&mut start)?;
    input.rewind()?;
    let fixed = &ours[..if encoding.format == Format::Pcap { 16 } else { 28 }];
    let plain = if encoding.is_zstd { zstd::stored_start(&start) } else { Some(&*start) };
    Ok(plain.is_some_and(|plain| plain.iter().zip(fixed).all(|(one, other)| one == other)))
}

// Each of these passes over one piece, and returns its length, or `None` if something else is there.

fn skip_record(input: &mut (impl Read + Seek), is_first: bool) -> io::Result<Option<u64>> {
    if is_first {
        return input.seek_relative(PCAP_HEADER.cast_signed()).map(|()| Some(PCAP_HEADER));
    }
    let header @ [_, nanoseconds, captured, _] =
        [word(input)?, word(input)?, word(input)?, word(input)?];
    let len = RECORD_HEADER as u64 + u64::from(captured);
    if header == [0; 4] || nanoseconds >= 1_000_000_000 || len > LONGEST_RECORD as u64 {
        return Ok(None);
    }
    input.seek_relative(captured.into()).map(|()| Some(len))
}

/// Only zeros follow the next `left` bytes.
fn skip_block(input: &mut (impl Read + Seek), nth: u64, left: u64) -> io::Result<Option<u64>> {
    let is_expected = matches!(
        (nth, word(input)?),
        (0, SECTION_HEADER_BLOCK)
            | (1, INTERFACE_DESCRIPTION_BLOCK)
            | (2.., ENHANCED_PACKET_BLOCK | INTERFACE_STATISTIC_BLOCK)
    );
    if !is_expected {
        return Ok(None);
    }
    let len = word(input)?;
    if !(12..=LONGEST_PIECE).contains(&len.into()) {
        return Ok(None);
    }
    input.seek_relative((len - 12).into())?;
    match word(input)? {
        0 if u64::from(len) > left => Err(io::ErrorKind::UnexpectedEof.into()),
        again => Ok((again == len).then_some(len.into())),
    }
}

fn word(input: &mut impl Read) -> io::Result<u32> {
    let mut bytes = [0; 4];
    input.read_exact(&mut bytes).map(|()| u32::from_ne_bytes(bytes))
}

#[cfg(test)]
mod tests {
    use super::super::spool::{Lens, Records};
    use super::*;

    fn encodings() -> [Encoding; 4] {
        [".pcap", ".pcapng", ".pcap.zst", ".pcapng.zst"].map(|name| Encoding::split(name).1)
    }

    /// A finished file of `count` packets, each a piece of its own.
    fn capture(encoding: Encoding, count: usize) -> Vec<u8> {
        let record = [[1, 2, 61, 61].map(u32::to_ne_bytes).as_flattened(), &[7; 61]].concat();
        let lens = &[Lens { record: 77, packet: 61 }];
        let records = Records { bytes: &record, lens, snaplen: 99, are_blocks: false };
        let mut file = encoding.begin(&encoding.format.header(99).unwrap());
        for _ in 0..count {
            let end = file.len() - 3;
            file[end] &= !u8::from(encoding.is_zstd);
            file.extend(encoding.encode(records, &mut Vec::new()));
        }
        file
    }

    /// Whether a file of `bytes` is accepted, and what is there afterwards.
    fn repaired(bytes: &[u8], encoding: Encoding) -> (bool, Option<Vec<u8>>) {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("part");
        fs::write(&path, bytes).unwrap();
        (cut_to_whole_records(&path, encoding).is_ok(), fs::read(&path).ok())
    }

    #[test]
    fn a_file_that_is_cut_off_anywhere_keeps_its_whole_records() {
        for encoding in encodings() {
            let files = [0, 1, 2].map(|count| capture(encoding, count));
            for len in 0..=files[2].len() {
                let expected = files[1..].iter().rfind(|file| file.len() <= len).cloned();
                assert_eq!(repaired(&files[2][..len], encoding), (true, expected), "{len}");
            }
            let after_a_loss_of_power = [&files[2][..], &vec![0; 1 << 20]].concat();
            assert!(repaired(&after_a_loss_of_power, encoding) == (true, Some(files[2].clone())));
        }
    }

    #[test]
    fn a_foreign_or_damaged_file_is_left_as_it_is() {
        // What `echo precious | zstd -1 --no-check` writes, with the same frame header as ours.
        let other_zstd = [&zstd::FRAME_HEADER[..], b"\x49\0\0precious\n"].concat();
        for encoding in encodings() {
            let ours = capture(encoding, 3);
            let mut damaged = ours.clone();
            damaged[capture(encoding, 1).len()..][..16].fill(0xff);
            let others = encodings().into_iter().filter(|&other| other != encoding);
            for foreign in others.map(|other| capture(other, 3)).chain([
                b"x".to_vec(),
                b"precious".to_vec(),
                other_zstd.clone(),
                damaged,
                [&ours[..], b"a note that somebody has added"].concat(),
                [&ours[..], &[0; 100], &ours].concat(),
                [&ours[..], &vec![0xff; 1 << 20]].concat(),
            ]) {
                assert!(repaired(&foreign, encoding) == (false, Some(foreign)), "{encoding:?}");
            }
        }
    }

    #[test]
    fn a_file_that_is_in_use_is_left_as_it_is() {
        let (file, encoding) = (tempfile::NamedTempFile::new().unwrap(), Encoding::default());
        fs::write(&file, capture(encoding, 0)).unwrap();
        file.as_file().lock_shared().unwrap();
        cut_to_whole_records(file.path(), encoding).unwrap_err();
        assert_eq!(fs::read(&file).unwrap(), capture(encoding, 0));
    }

    #[test]
    fn fuzz_repair() {
        let examples = encodings().map(|encoding| capture(encoding, 3));
        pollmode_fuzz::bytes(5000, examples, |bytes| {
            for encoding in encodings() {
                let whole_of = |bytes| whole_len(&mut io::Cursor::new(bytes), encoding).ok();
                let Some(whole) = whole_of(bytes) else { continue };
                let ours = capture(encoding, 0);
                assert!(bytes.iter().zip(&ours[..6]).all(|(one, other)| one == other));
                if let Some(whole) = whole {
                    assert_eq!(whole_of(&bytes[..whole as usize]), Some(Some(whole)));
                }
            }
        });
    }
}
