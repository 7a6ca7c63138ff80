//! Where control sockets are. `NAME.sock` is alive for as long as some process holds `NAME.lock`.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use rustix::net::sockopt::socket_peercred;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::geteuid;

use crate::{Error, Result};

const OVERRIDE: &str = "POLLMODE_RUNTIME_DIR";
const SYSTEM: &str = "/run/pollmode";
/// What `sockaddr_un` has room for.
const MAX_PATH_LEN: usize = 107;

/// The folders that may have sockets, the preferred first.
fn folders() -> Vec<PathBuf> {
    let variable =
        |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    if let Some(folder) = variable(OVERRIDE) {
        return vec![folder];
    }
    let session = variable("XDG_RUNTIME_DIR").map(|folder| folder.join("pollmode"));
    let last = PathBuf::from(format!("/tmp/pollmode-{}", geteuid().as_raw()));
    [Some(SYSTEM.into()), session, Some(last)].into_iter().flatten().collect()
}

/// Whether no other user can put a socket in `folder`.
fn is_ours(folder: &Path) -> bool {
    fs::symlink_metadata(folder).is_ok_and(|found| {
        found.is_dir() && found.uid() == geteuid().as_raw() && found.mode() & 0o022 == 0
    })
}

/// The first folder that we own or can create.
pub(super) fn find_or_create() -> Result<PathBuf> {
    let is_usable = |folder: &PathBuf| {
        // A failure shows in the check below.
        let _ = DirBuilder::new().mode(0o700).create(folder);
        is_ours(folder) && rustix::fs::access(folder, rustix::fs::Access::WRITE_OK).is_ok()
    };
    folders().into_iter().find(is_usable).ok_or_else(|| {
        Error::runtime(format!("there is no folder for the control socket among {:?}", folders()))
            .with_remedy(format!("set {OVERRIDE} to one that only this user can write to"))
    })
}

/// A control socket that answers.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Instance {
    pub(super) name: String,
    socket: PathBuf,
    /// If the folder is another user's. The socket could be a link to any other, so its server must be that user's.
    pub(super) user: Option<u32>,
}

impl Instance {
    pub(super) fn connect(&self) -> io::Result<UnixStream> {
        let Some(user) = self.user else {
            return with_short_path(&self.socket, |path| UnixStream::connect(path));
        };
        // A server that accepts nobody would hold a blocking call for ever.
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let stream = UnixStream::from(net::socket_with(
            AddressFamily::UNIX,
            SocketType::STREAM,
            flags,
            None,
        )?);
        with_short_path(&self.socket, |path| {
            Ok(net::connect(&stream, &SocketAddrUnix::new(path)?)?)
        })?;
        stream.set_nonblocking(false)?;
        if socket_peercred(&stream)?.uid.as_raw() != user {
            return Err(io::Error::other("another user listens there"));
        }
        Ok(stream)
    }
}

/// The system's instances and this user's, and whether there may be others that we cannot reach.
pub(super) fn instances() -> (Vec<Instance>, bool) {
    // Anybody can make a folder in /tmp, but only root can give one away in /run.
    let trusted = folders().into_iter().filter(|folder| {
        !folder.starts_with("/tmp") || is_ours(folder) || std::env::var_os(OVERRIDE).is_some()
    });
    instances_in(trusted.map(|folder| (folder, None)))
}

/// Those in the folders of other users, if this is root.
pub(super) fn instances_of_others() -> Vec<Instance> {
    if !geteuid().is_root() || std::env::var_os(OVERRIDE).is_some_and(|folder| !folder.is_empty()) {
        return Vec::new();
    }
    let of_each_user = |parent: &str, prefix: &'static str, below: &'static str| {
        fs::read_dir(parent).into_iter().flatten().flatten().filter_map(move |entry| {
            let user: u32 = entry.file_name().to_str()?.strip_prefix(prefix)?.parse().ok()?;
            let is_theirs = user != 0 && entry.metadata().ok()?.uid() == user;
            is_theirs.then(|| (entry.path().join(below), Some(user)))
        })
    };
    instances_in(of_each_user("/run/user", "", "pollmode").chain(of_each_user(
        "/tmp",
        "pollmode-",
        "",
    )))
    .0
}

fn instances_in(folders: impl Iterator<Item = (PathBuf, Option<u32>)>) -> (Vec<Instance>, bool) {
    let (mut found, mut is_denied) = (Vec::new(), false);
    for (folder, user) in folders {
        let entries = fs::read_dir(folder)
            .inspect_err(|error| is_denied |= error.kind() == io::ErrorKind::PermissionDenied);
        for socket in entries.into_iter().flatten().flatten().map(|entry| entry.path()) {
            let Some(name) =
                socket.file_name().and_then(|name| name.to_str()?.strip_suffix(".sock"))
            else {
                continue;
            };
            let instance = Instance { name: name.to_owned(), socket, user };
            match instance.connect() {
                Ok(_) => found.push(instance),
                Err(error) => is_denied |= error.kind() == io::ErrorKind::PermissionDenied,
            }
        }
    }
    found.sort();
    (found, is_denied)
}

/// Binds or connects to `socket`, however long its path is.
pub(super) fn with_short_path<T>(
    socket: &Path,
    with: impl FnOnce(&Path) -> io::Result<T>,
) -> io::Result<T> {
    match (socket.parent(), socket.file_name()) {
        (Some(folder), Some(name)) if socket.as_os_str().len() > MAX_PATH_LEN => {
            let folder = File::open(folder)?;
            with(&Path::new(&format!("/proc/self/fd/{}", folder.as_raw_fd())).join(name))
        }
        _ => with(socket),
    }
}
