//! A capture on a disk that can fill. Its records are passed on to the receiver through a pipe.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::process::Command;

use pollmode_testbed::capture::Dialect;
use pollmode_testbed::eventually;
use pollmode_testbed::host::{Requirement, run};
use pollmode_testbed::network::{isolate, isolate_mounts};
use rustix::fs::{CWD, Mode, OFlags};
use tempfile::TempDir;

const FILE_HEADER: u64 = 24;
const RECORD_HEADER: usize = 16;
/// More than the soak writes before it next empties the capture.
const NORMAL_SIZE: u64 = 512 << 20;

pub struct Disk {
    folder: TempDir,
    pipe: File,
    /// How much of the capture has been read, and the bytes of that not yet written to the pipe.
    offset: u64,
    unsent: Vec<u8>,
}

impl Disk {
    pub fn mount() -> Requirement<Self> {
        isolate().and_then(|()| isolate_mounts())?;
        let folder = tempfile::tempdir().unwrap();
        run(&format!("mount -t tmpfs -o size={NORMAL_SIZE} none {}", folder.path().display()));
        let path = folder.path().join("pipe");
        rustix::fs::mkfifoat(CWD, &path, Mode::RWXU).unwrap();
        let flags = OFlags::RDWR | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let mut pipe = File::from(rustix::fs::open(&path, flags, Mode::empty()).unwrap());
        let dialect = Dialect {
            big_endian: cfg!(target_endian = "big"),
            nanoseconds: true,
            ..Dialect::USUAL
        };
        pipe.write_all(&dialect.encode(&[])).unwrap();
        Ok(Self { folder, pipe, offset: FILE_HEADER, unsent: Vec::new() })
    }

    /// The receiver, and the sender with more `arguments`.
    pub fn devices(&self, arguments: &str) -> [String; 2] {
        [
            format!("net_pcap0,rx_pcap={}", self.folder.path().join("pipe").display()),
            format!("net_pcap1,tx_pcap={}{arguments}", self.capture().display()),
        ]
    }

    fn capture(&self) -> PathBuf {
        self.folder.path().join("out.pcap")
    }

    /// Moves whole records from the capture into the pipe. Returns whether there were any.
    pub fn copy_to_pipe(&mut self) -> bool {
        if self.unsent.is_empty() {
            self.unsent.resize(32 << 10, 0);
            let file = File::open(self.capture()).unwrap();
            let (read, mut whole) = (file.read_at(&mut self.unsent, self.offset).unwrap(), 0);
            while let Some(header) = self.unsent[whole..read].first_chunk::<RECORD_HEADER>()
                && let len = RECORD_HEADER + u32::from_ne_bytes(header.as_chunks().0[2]) as usize
                && whole + len <= read
            {
                whole += len;
            }
            self.unsent.truncate(whole);
            self.offset += whole as u64;
        }
        let had_any = !self.unsent.is_empty();
        // It fails while the pipe is full.
        let sent = self.pipe.write(&self.unsent).unwrap_or(0);
        self.unsent.drain(..sent);
        had_any
    }

    /// Leaves room for little more than is written already.
    pub fn fill(&self) {
        // The kernel refuses a size that a writer's thread has outgrown meanwhile.
        eventually("the disk has shrunk", || {
            let usage = rustix::fs::statvfs(self.folder.path()).unwrap();
            let bytes = (usage.f_blocks - usage.f_bfree) * usage.f_frsize + (64 << 10);
            let mut mount = Command::new("mount");
            mount.args(["-o", &format!("remount,size={bytes}")]).arg(self.folder.path());
            mount.output().unwrap().status.success()
        });
    }

    /// Empties the capture, all of which must have been passed on.
    pub fn empty_capture(&mut self) {
        File::options().write(true).open(self.capture()).unwrap().set_len(0).unwrap();
        self.offset = FILE_HEADER;
    }

    pub fn make_room(&self) {
        self.resize(NORMAL_SIZE);
    }

    fn resize(&self, bytes: u64) {
        run(&format!("mount -o remount,size={bytes} {}", self.folder.path().display()));
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        // A folder that has a mount cannot be removed.
        run(&format!("umount --lazy {}", self.folder.path().display()));
    }
}
