//! Who may connect to a socket's file.

use std::fs::{self, File, Permissions};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt, chown};
use std::path::Path;

use rustix::fs::{Mode, OFlags, open};

use crate::base::error::OrCannot;
use crate::driver::{Arg, ArgKind, Args};
use crate::{Error, Result};

/// What is `None` stays as the process's user, group and umask make it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Access {
    owner: Option<u32>,
    group: Option<u32>,
    mode: Option<u32>,
}

impl Access {
    pub(crate) const OWNER: Arg = Arg::new(
        "owner",
        ArgKind::Text("USER"),
        "the owner of the socket's file, by name or number",
    );
    pub(crate) const GROUP: Arg = Arg::new("group", ArgKind::Text("GROUP"), "its group");
    pub(crate) const MODE: Arg =
        Arg::new("mode", ArgKind::Text("OCTAL"), "its permissions; 660 if it is given a group");

    pub(crate) fn new(args: &Args) -> Result<Self> {
        let id = |arg: &Arg, kind: &str, find: fn(&str) -> Option<u32>| {
            let unknown = |name| {
                Error::config(format!("there is no {kind} `{name}`"))
                    .with_remedy(format!("give `{}` a {kind}'s name or number", arg.name))
            };
            // To `chown`, the highest number means no change.
            let number = |name: &str| name.parse().ok().filter(|&id| id != u32::MAX);
            args.text(arg)
                .map(|name| number(name).or_else(|| find(name)).ok_or_else(|| unknown(name)))
                .transpose()
        };
        let octal = |text: &str| {
            u32::from_str_radix(text, 8).ok().filter(|mode| *mode <= 0o777).ok_or_else(|| {
                Error::config(format!("`{text}` is not a file's mode"))
                    .with_remedy("write it as for chmod, such as 660")
            })
        };
        let group = id(&Self::GROUP, "group", |name| Some(uzers::get_group_by_name(name)?.gid()))?;
        Ok(Self {
            owner: id(&Self::OWNER, "user", |name| Some(uzers::get_user_by_name(name)?.uid()))?,
            group,
            // Connecting takes the right to write, which the usual umask denies a group.
            mode: args.text(&Self::MODE).map(octal).transpose()?.or(group.map(|_| 0o660)),
        })
    }

    pub(super) fn apply(self, path: &Path) -> Result<()> {
        if self == Self::default() {
            return Ok(());
        }
        // Whoever can write to the folder could put a link to any file in the socket's place.
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let file = File::from(
            open(path, flags, Mode::empty()).or_cannot(format!("open `{}`", path.display()))?,
        );
        if !file.metadata().is_ok_and(|found| found.file_type().is_socket() && found.nlink() == 1) {
            return Err(Error::runtime(format!("`{}` has been replaced", path.display()))
                .with_remedy("use a folder that no other user can write to"));
        }
        let opened = format!("/proc/self/fd/{}", file.as_raw_fd());
        if let Some(mode) = self.mode {
            fs::set_permissions(&opened, Permissions::from_mode(mode))
                .or_cannot(format!("set the mode of `{}`", path.display()))?;
        }
        chown(&opened, self.owner, self.group)
            .or_cannot(format!("give `{}` its owner and group", path.display()))
            .map_err(|error| {
                error.with_remedy("grant CAP_CHOWN, or name only a group that this user is in")
            })
    }
}
