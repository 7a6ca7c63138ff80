//! Unix sockets that carry descriptors. Nothing here blocks.

mod access;
mod closer;

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fmt, fs};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};

use crate::base::busy_retry::BusyRetry;
use crate::base::error::OrCannot;
use crate::{Error, Result};
pub(crate) use access::Access;
pub(crate) use closer::Closer;

/// The most descriptors that a message can carry. The kernel closes any more.
pub(crate) const MOST_DESCRIPTORS: usize = 8;
const LONGEST_NAME: usize = 107;
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Address {
    /// A name in the network namespace.
    Abstract(String),
    File(PathBuf),
}

impl Address {
    pub(crate) fn new(name: &str, is_abstract: bool) -> Result<Self> {
        if name.len() > LONGEST_NAME || name.contains('\0') {
            let long = Error::config(format!("`{name}` cannot be the name of a socket"));
            return Err(long.with_remedy(format!("use at most {LONGEST_NAME} bytes")));
        }
        Ok(if is_abstract { Self::Abstract(name.to_owned()) } else { Self::File(name.into()) })
    }

    fn raw(&self) -> Result<SocketAddrUnix, Errno> {
        match self {
            Self::Abstract(name) => SocketAddrUnix::new_abstract_name(name.as_bytes()),
            Self::File(path) => SocketAddrUnix::new(path),
        }
    }

    pub(crate) fn connect(&self, kind: SocketType) -> Result<Stream, Errno> {
        let socket = net::socket_with(AddressFamily::UNIX, kind, FLAGS, None)?;
        net::connect(&socket, &self.raw()?).map(|()| Stream(socket))
    }

    /// Whether it is a socket's file that nobody has bound.
    fn is_stale(&self) -> bool {
        let Self::File(path) = self else { return false };
        // A live listener refuses the wrong type with another error, and never hears of it.
        is_socket(path)
            && self.connect(SocketType::DGRAM).is_err_and(|error| error == Errno::CONNREFUSED)
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Abstract(name) => write!(f, "the abstract socket `{name}`"),
            Self::File(path) => write!(f, "the socket file `{}`", path.display()),
        }
    }
}

/// A listening socket. Its file goes with it.
pub(crate) struct Listener {
    /// `None` only while it is dropped.
    socket: Option<OwnedFd>,
    /// The path, with the device and inode, in case another file takes its place.
    file: Option<(PathBuf, (u64, u64))>,
}

impl Listener {
    pub(crate) fn bind(address: &Address, kind: SocketType, access: Access) -> Result<Self> {
        let socket =
            net::socket_with(AddressFamily::UNIX, kind, FLAGS, None).or_cannot("open a socket")?;
        let path = match address {
            Address::File(path) => {
                Some(std::path::absolute(path).or_cannot(format!("find {address}"))?)
            }
            Address::Abstract(_) => None,
        };
        let attempt = || -> Result<_> {
            if let Some(path) = path.as_ref().filter(|_| address.is_stale()) {
                fs::remove_file(path).or_cannot(format!("replace {address}"))?;
            }
            Ok(address.raw().and_then(|raw| net::bind(&socket, &raw)))
        };
        let is_other_file = || path.as_deref().is_some_and(|path| !is_socket(path));
        let is_taken = |bound: &_| matches!(bound, Ok(Err(Errno::ADDRINUSE))) && !is_other_file();
        match BusyRetry::On.run(attempt, is_taken)? {
            Err(Errno::ADDRINUSE) if is_other_file() => {
                let other = Error::runtime(format!("{address} exists, and is not a socket"));
                return Err(other.with_remedy("remove it, or choose another name"));
            }
            Err(Errno::ADDRINUSE) => {
                let taken = Error::runtime(format!("{address} is in use"));
                return Err(
                    taken.with_remedy("stop what has it, be its client, or choose another name")
                );
            }
            result => result.or_cannot(format!("listen on {address}"))?,
        }
        // Nobody can connect until it listens.
        let listening = (path.as_deref().map_or(Ok(()), |path| access.apply(path)))
            .and_then(|()| net::listen(&socket, 128).or_cannot(format!("listen on {address}")));
        let file = path.and_then(|path| identity(&path).map(|ours| (path, ours)));
        let listener = Self { socket: Some(socket), file };
        listening.map(|()| listener)
    }

    pub(crate) fn accept(&self) -> Option<Stream> {
        net::accept_with(self.socket.as_ref()?, FLAGS).ok().map(Stream)
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        if let Some((path, _)) =
            self.file.take().filter(|(path, ours)| identity(path) == Some(*ours))
        {
            // The next listener replaces it anyway.
            let _ = fs::remove_file(path);
        }
        self.socket.take().into_iter().for_each(closer::close_listener);
    }
}

fn is_socket(path: &Path) -> bool {
    fs::symlink_metadata(path).is_ok_and(|file| file.file_type().is_socket())
}

fn identity(path: &Path) -> Option<(u64, u64)> {
    fs::symlink_metadata(path).ok().map(|file| (file.dev(), file.ino()))
}

/// A connected socket.
pub(crate) struct Stream(pub(super) OwnedFd);

impl Stream {
    /// Returns how many bytes were sent.
    pub(crate) fn send(&self, bytes: &[u8], files: &[BorrowedFd<'_>]) -> Result<usize, Errno> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_DESCRIPTORS))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !files.is_empty() && !control.push(SendAncillaryMessage::ScmRights(files)) {
            return Err(Errno::TOOMANYREFS);
        }
        net::sendmsg(&self.0, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL)
    }

    /// Returns how many bytes came, which is none at the end. Their descriptors are added to `files`.
    pub(crate) fn receive(
        &self,
        bytes: &mut [u8],
        files: &mut Vec<OwnedFd>,
    ) -> Result<usize, Errno> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_DESCRIPTORS))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let mut buffers = [IoSliceMut::new(bytes)];
        let mut attempt =
            || net::recvmsg(&self.0, &mut buffers, &mut control, RecvFlags::CMSG_CLOEXEC);
        // A peer that closed without reading everything causes an error first, and its last messages follow.
        let received = attempt()
            .or_else(|error| if error == Errno::CONNRESET { attempt() } else { Err(error) })?;
        let before = files.len();
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(sent) = message {
                files.extend(sent);
            }
        }
        let is_short =
            received.flags.contains(ReturnFlags::CTRUNC) && files.len() - before < MOST_DESCRIPTORS;
        if is_short { Err(Errno::MFILE) } else { Ok(received.bytes) }
    }

    /// Waits until there is something to receive, and says whether there is.
    pub(crate) fn wait(&self, longest: Duration) -> bool {
        let timeout = Timespec::try_from(longest).unwrap_or_default();
        poll(&mut [PollFd::new(&self.0, PollFlags::IN)], Some(&timeout))
            .is_ok_and(|ready| ready > 0)
    }
}

impl AsFd for Stream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
