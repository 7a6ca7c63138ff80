//! A file that a run writes: locked from when it is opened, and left as it was until the run has started.

use std::fs::{self, File, Metadata, OpenOptions, TryLockError};
use std::io::{self, Seek};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use pcap_file::pcap::PcapHeader;
use rustix::fs::{Access, FallocateFlags, fallocate, fstatfs, fstatvfs};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use crate::base::error::OrCannot;
use crate::{Error, Result, logging};

const PCAP_HEADER_LEN: u64 = 24;
/// The type of the file system that holds pipes with no name.
const PIPEFS_MAGIC: rustix::fs::FsWord = 0x5049_5045;

/// What happens to the old contents of an output file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum OldContents {
    #[default]
    Overwrite,
    /// The file is renamed, unless it is empty or a capture with no packets.
    SetAside,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FileKind {
    Regular,
    NamedPipe,
    UnnamedPipe,
    Device,
}

/// An output that no other port or process of ours reads or writes. If it was created here and is never
/// [begun](Self::begin), it is removed again.
#[derive(Debug)]
pub struct OutputFile {
    path: PathBuf,
    options: OpenOptions,
    old: OldContents,
    file: File,
    kind: FileKind,
    is_new: bool,
    /// Whether a port reads the old contents, which is harmless if they are set aside.
    is_being_read: bool,
}

impl OutputFile {
    /// Opens or creates `path` with permissions `mode`, and locks it. For a pipe, this waits for a reader.
    pub fn open(path: &Path, mode: u32) -> Result<Self> {
        Self::open_with(path, File::options().create(true).mode(mode), OldContents::Overwrite)
            .map_err(|error| cannot_write(path, error))
    }

    pub(crate) fn open_with(
        path: &Path,
        options: &mut OpenOptions,
        old: OldContents,
    ) -> io::Result<Self> {
        loop {
            let is_new = !path.exists();
            let file = options.write(true).open(path)?;
            let kind = FileKind::of(&file)?;
            let is_being_read = match kind {
                FileKind::Regular => lock(&file, old == OldContents::SetAside)?,
                FileKind::NamedPipe => lock(&file, false)?,
                FileKind::UnnamedPipe | FileKind::Device => false,
            };
            // Whoever had the lock may have renamed or removed the file meanwhile.
            if kind != FileKind::Regular || is_at(&file, path) {
                let (path, options) =
                    (path.canonicalize().or_else(|_| std::path::absolute(path))?, options.clone());
                let output = Self { path, options, old, file, kind, is_new, is_being_read };
                return output.check_folder().map(|()| output);
            }
        }
    }

    /// Standard output, if it cannot be treated as a path: it is a socket, or a file that holds something
    /// already, as after `>>`. Like a device, it is only appended to.
    pub(crate) fn standard_output(path: &Path) -> io::Result<Option<Self>> {
        let (metadata, mut options) = (fs::metadata(path)?, File::options());
        let file = if metadata.file_type().is_socket() {
            let socket = File::from(io::stdout().as_fd().try_clone_to_owned()?);
            rustix::io::ioctl_fionbio(&socket, true)?;
            socket
        } else if metadata.is_file() && metadata.len() > 0 {
            let file = options.append(true).open(path)?;
            lock(&file, false)?;
            file
        } else {
            return Ok(None);
        };
        let (path, old, kind) = (path.to_owned(), OldContents::Overwrite, FileKind::Device);
        Ok(Some(Self { path, options, old, file, kind, is_new: false, is_being_read: false }))
    }

    /// The open file.
    pub fn file(&self) -> &File {
        &self.file
    }

    pub(crate) fn kind(&self) -> FileKind {
        self.kind
    }

    /// Makes the file empty. From now on it is kept.
    pub fn begin(&mut self) -> io::Result<()> {
        if self.kind != FileKind::Regular {
            return Ok(());
        }
        loop {
            if !is_at(&self.file, &self.path) {
                *self = Self::open_with(&self.path, &mut self.options, self.old)?;
            }
            if !self.must_be_set_aside()? {
                self.is_new = false;
                return self.cut_to(0);
            }
            self.set_aside()?;
        }
    }

    /// Begins once more, after somebody has removed or shortened the file. What is left of it is kept.
    pub(crate) fn begin_again(&mut self) -> io::Result<()> {
        self.old = OldContents::SetAside;
        self.begin()
    }

    /// Truncates a regular file to `len` bytes, and goes on writing from there.
    pub fn cut_to(&mut self, len: u64) -> io::Result<()> {
        if self.kind == FileKind::Regular {
            // Never lengthen it with zeros.
            self.file.set_len(len.min(self.file.metadata()?.len()))?;
            self.file.seek(io::SeekFrom::Start(len))?;
        }
        Ok(())
    }

    /// Fails, and changes nothing, if the disk has no room for a regular file of `len` bytes.
    pub fn reserve(&self, len: u64) -> io::Result<()> {
        if self.kind != FileKind::Regular {
            return Ok(());
        }
        if getrlimit(Resource::Fsize).current.is_some_and(|limit| len > limit) {
            return Err(Errno::FBIG.into());
        }
        match fallocate(&self.file, FallocateFlags::KEEP_SIZE, 0, len) {
            Err(error @ (Errno::NOSPC | Errno::DQUOT)) => Err(error.into()),
            Err(Errno::OPNOTSUPP) if self.reports_no_room(len) => Err(Errno::NOSPC.into()),
            // File systems refuse this in many ways, and then writing will tell.
            _ => Ok(()),
        }
    }

    /// Whether the file system's count of free blocks, if it has one, is too low for a length of `len`.
    fn reports_no_room(&self, len: u64) -> bool {
        let growth = len.saturating_sub(self.file.metadata().map_or(0, |file| file.len()));
        fstatvfs(&self.file).is_ok_and(|disk| {
            disk.f_blocks > 0 && disk.f_bavail.saturating_mul(disk.f_frsize) < growth
        })
    }

    /// Whether the file still has its name, and a length of `len`.
    pub(crate) fn is_intact(&self, len: u64) -> bool {
        is_at(&self.file, &self.path) && self.file.metadata().is_ok_and(|file| file.len() == len)
    }

    fn must_be_set_aside(&self) -> io::Result<bool> {
        if self.old != OldContents::SetAside || self.kind != FileKind::Regular {
            return Ok(false);
        }
        let is_header = |bytes: Vec<u8>| PcapHeader::from_slice(&bytes).is_ok();
        Ok(self.is_being_read
            || match self.file.metadata()?.len() {
                0 => false,
                PCAP_HEADER_LEN => !fs::read(&self.path).is_ok_and(is_header),
                _ => true,
            })
    }

    /// Finds out before anything starts whether the old file can be renamed.
    fn check_folder(&self) -> io::Result<()> {
        match self.path.parent() {
            Some(folder) if self.must_be_set_aside()? => {
                let flags = rustix::fs::AtFlags::EACCESS;
                rustix::fs::accessat(rustix::fs::CWD, folder, Access::WRITE_OK, flags)
                    .map_err(|error| cannot_set_aside(&error.into()))
            }
            _ => Ok(()),
        }
    }

    fn set_aside(&mut self) -> io::Result<()> {
        let metadata = self.file.metadata()?;
        let aside = reserve_name(&self.path, &metadata)?;
        if let Err(error) = fs::rename(&self.path, &aside) {
            // An empty file that stays does no harm.
            let _ = fs::remove_file(&aside);
            return Err(cannot_set_aside(&error));
        }
        logging::info!("the old `{}` is kept as `{}`", self.path.display(), aside.display());
        // A capture that only its owner could read is followed by another such.
        self.options.mode(metadata.mode() & 0o666);
        Ok(())
    }
}

impl Drop for OutputFile {
    fn drop(&mut self) {
        if self.is_new && is_at(&self.file, &self.path) {
            // An empty file that stays does no harm.
            let _ = fs::remove_file(&self.path);
        }
        // Closing would not unlock it while a child that is being started has a copy of the descriptor.
        let _ = self.file.unlock();
    }
}

impl FileKind {
    /// Whether writing may go on after `error`, once there is room. What is only appended to cannot be cut back
    /// to a whole record.
    pub(crate) fn lacks_room(self, error: &io::Error) -> bool {
        self == Self::Regular
            && match error.kind() {
                io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => true,
                // A soft limit on the size of files can be raised.
                io::ErrorKind::FileTooLarge => {
                    let limit = getrlimit(Resource::Fsize);
                    limit.current != limit.maximum
                }
                _ => false,
            }
    }

    fn of(file: &File) -> io::Result<Self> {
        let kind = file.metadata()?.file_type();
        Ok(match (kind.is_file(), kind.is_fifo()) {
            (true, _) => Self::Regular,
            (_, true) if fstatfs(file)?.f_type == PIPEFS_MAGIC => Self::UnnamedPipe,
            (_, true) => Self::NamedPipe,
            _ => Self::Device,
        })
    }
}

/// Returns whether the lock is shared with readers, which it is only if it `may_share`.
fn lock(file: &File, may_share: bool) -> io::Result<bool> {
    // A file system that has no locks is written without one.
    let is_taken = |outcome| matches!(outcome, Err(TryLockError::WouldBlock));
    if !is_taken(file.try_lock()) {
        return Ok(false);
    }
    let is_written = is_taken(file.try_lock_shared());
    if is_written || !may_share {
        let doing = if is_written { "writing" } else { "reading" };
        let cause = format!("it is locked, since another process or port is {doing} it");
        return Err(io::Error::new(io::ErrorKind::ResourceBusy, cause));
    }
    Ok(true)
}

fn is_at(file: &File, path: &Path) -> bool {
    let identity = |file: io::Result<Metadata>| file.ok().map(|file| (file.dev(), file.ino()));
    identity(file.metadata()) == identity(fs::metadata(path))
}

/// Creates `STEM-TIME.EXTENSION` beside `path`, so that renaming to it can replace nothing of value.
fn reserve_name(path: &Path, old: &Metadata) -> io::Result<PathBuf> {
    let written = UNIX_EPOCH + Duration::from_secs(old.mtime().try_into().unwrap_or(0_u32).into());
    let time = humantime::format_rfc3339_seconds(written).to_string().replace(['-', ':'], "");
    let mut attempt = 1;
    loop {
        let mut name = path.file_stem().unwrap_or_default().to_owned();
        name.push(if attempt == 1 { format!("-{time}") } else { format!("-{time}_{attempt}") });
        if let Some(extension) = path.extension() {
            name.extend([".".as_ref(), extension]);
        }
        let aside = path.with_file_name(name);
        match File::create_new(&aside) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => attempt += 1,
            Err(error) => return Err(cannot_set_aside(&error)),
            Ok(_) => return Ok(aside),
        }
    }
}

fn cannot_set_aside(error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("the file that is there cannot be set aside: {error}"))
}

pub(crate) fn cannot_write(path: &Path, error: io::Error) -> Error {
    let remedy = match (error.raw_os_error(), error.kind()) {
        (None, io::ErrorKind::ResourceBusy) => {
            Some("stop that one first, or write to another file")
        }
        (None, io::ErrorKind::PermissionDenied) => {
            Some("make its folder writable, or move it away")
        }
        _ => None,
    };
    let failure = Err::<(), _>(error).or_cannot(format!("write `{}`", path.display())).unwrap_err();
    remedy.into_iter().fold(failure, Error::with_remedy)
}
