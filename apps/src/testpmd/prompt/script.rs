//! Files of commands.

use std::fs::OpenOptions;
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, Instant};

use pollmode::{Error, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::OFlags;

use super::refusal::printable;
use super::{LONGEST_LINE, execute};
use crate::console;
use crate::testpmd::session::Session;

const LARGEST_FILE: u64 = 128 << 20;
/// How long a pipe's writer may take.
const PATIENCE: Duration = Duration::from_secs(5);

pub struct Script {
    name: String,
    /// Its device and inode.
    pub(super) identity: (u64, u64),
    text: Vec<u8>,
    echoes: bool,
}

impl Script {
    pub fn read(path: &Path, echoes: bool) -> Result<Self> {
        let name = printable(path.to_string_lossy().chars().take(256));
        let (identity, text) = read_all(path).map_err(|error| {
            Error::config(format!("cannot read commands from `{name}`: {error}"))
                .with_remedy("name a file of text")
        })?;
        Ok(Self { name, identity, text: as_utf8(text), echoes })
    }

    /// As in DPDK, a line that is refused does not keep the others from running.
    pub fn run(&self, session: &mut Session<'_>) {
        session.loading.push(self.identity);
        let lines = self
            .text
            .split(|&byte| byte == b'\n')
            .flat_map(|line| line.strip_suffix(b"\r").unwrap_or(line).split(|&byte| byte == b'\r'));
        for (number, line) in (1..).zip(lines).filter(|(_, line)| !line.trim_ascii().is_empty()) {
            if session.should_end() {
                break;
            }
            if self.echoes && line.len() <= LONGEST_LINE {
                console::print(format_args!(
                    "[{}] {}\n",
                    self.name,
                    printable(String::from_utf8_lossy(line).chars())
                ));
            }
            execute(session, line, Some(&format_args!("{}, line {number}", self.name)));
        }
        session.loading.pop();
        console::print(format_args!("Read CLI commands from {}\n", self.name));
    }
}

/// Neither an endless device nor a silent pipe can keep this from returning.
fn read_all(path: &Path) -> io::Result<((u64, u64), Vec<u8>)> {
    let flags = (OFlags::NONBLOCK | OFlags::NOCTTY).bits().cast_signed();
    let file = OpenOptions::new().read(true).custom_flags(flags).open(path)?;
    let (metadata, mut text, start) = (file.metadata()?, Vec::new(), Instant::now());
    loop {
        let left = Timespec::try_from(PATIENCE.saturating_sub(start.elapsed())).ok();
        if poll(&mut [PollFd::new(&file, PollFlags::IN)], left.as_ref())? == 0
            || start.elapsed() > PATIENCE
        {
            return Err(io::Error::other(format!("it has not ended after {PATIENCE:?}")));
        }
        match (&file).take(LARGEST_FILE + 1 - text.len() as u64).read_to_end(&mut text) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(error) => return Err(error),
            Ok(_) if text.len() as u64 > LARGEST_FILE => {
                return Err(io::Error::other(format!("it has over {} MiB", LARGEST_FILE >> 20)));
            }
            Ok(_) => return Ok(((metadata.dev(), metadata.ino()), text)),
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
