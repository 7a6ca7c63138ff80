//! Reading a file of text, as any system saves it.

use std::fs::OpenOptions;
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::OFlags;

const LARGEST_FILE: u64 = 128 << 20;
/// How long a pipe's writer may take.
const READ_TIMEOUT: Duration = Duration::from_secs(5);

/// A file's device and inode.
pub type Identity = (u64, u64);

/// The lines of `text` that are not blank, each with its number.
pub fn lines(text: &[u8]) -> impl Iterator<Item = (usize, &[u8])> {
    let lines = text
        .split(|&byte| byte == b'\n')
        .flat_map(|line| line.strip_suffix(b"\r").unwrap_or(line).split(|&byte| byte == b'\r'));
    (1..).zip(lines).filter(|(_, line)| !line.trim_ascii().is_empty())
}

/// Neither an endless device nor a silent pipe can keep this from returning.
pub fn read(path: &Path) -> io::Result<(Identity, Vec<u8>)> {
    let flags = (OFlags::NONBLOCK | OFlags::NOCTTY).bits().cast_signed();
    let file = OpenOptions::new().read(true).custom_flags(flags).open(path)?;
    let (metadata, mut text, start) = (file.metadata()?, Vec::new(), Instant::now());
    loop {
        let left = Timespec::try_from(READ_TIMEOUT.saturating_sub(start.elapsed())).ok();
        if poll(&mut [PollFd::new(&file, PollFlags::IN)], left.as_ref())? == 0
            || start.elapsed() > READ_TIMEOUT
        {
            return Err(io::Error::other(format!("it has not ended after {READ_TIMEOUT:?}")));
        }
        match (&file).take(LARGEST_FILE + 1 - text.len() as u64).read_to_end(&mut text) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(error) => return Err(error),
            Ok(_) if text.len() as u64 > LARGEST_FILE => {
                return Err(io::Error::other(format!("it has over {} MiB", LARGEST_FILE >> 20)));
            }
            Ok(_) => return Ok(((metadata.dev(), metadata.ino()), as_utf8(text))),
        }
    }
}

/// Takes off a byte-order mark. Windows writes UTF-16 when output is redirected.
fn as_utf8(text: Vec<u8>) -> Vec<u8> {
    let (units, decode): (_, fn([u8; 2]) -> u16) = match &text[..] {
        [0xef, 0xbb, 0xbf, rest @ ..] => return rest.to_vec(),
        [0xff, 0xfe, rest @ ..] => (rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => (rest, u16::from_be_bytes),
        _ => return text,
    };
    String::from_utf16_lossy(&units.as_chunks().0.iter().copied().map(decode).collect::<Vec<_>>())
        .into_bytes()
}
