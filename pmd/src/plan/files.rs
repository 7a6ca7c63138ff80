//! No file that is written may also be read, or written twice, under any name.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use super::PortPlan;
use crate::driver::ArgKind;
use crate::{Error, Result};

/// As many links as the kernel follows.
const MAX_LINKS: usize = 40;

#[derive(PartialEq, Eq, Hash)]
enum Identity {
    Existing { device: u64, inode: u64 },
    Future(PathBuf),
}

pub(crate) fn check(ports: &[PortPlan], reserved: &[PathBuf]) -> Result<()> {
    let named = |kind| {
        ports.iter().filter(|port| !port.is_closed).flat_map(move |port| {
            let files = port.args.given().filter(move |(arg, _)| arg.kind == kind);
            files.map(|(arg, path)| {
                (Path::new(path), format!("`{}={path}` of {}", arg.name, port.name))
            })
        })
    };
    // A pipe holds nothing to overwrite, so one port may feed another through it.
    let is_pipe = |path: &Path| fs::metadata(path).is_ok_and(|file| file.file_type().is_fifo());
    let mut uses: HashMap<_, _> = named(ArgKind::InputFile)
        .filter(|(path, _)| !is_pipe(path))
        .filter_map(|(path, by)| Some((identify(path)?, by)))
        .collect();
    let reserved = reserved.iter().map(|path| (path.as_path(), format!("`{}`", path.display())));
    for (path, by) in named(ArgKind::OutputFile).chain(reserved) {
        if let Some(other) = identify(path).and_then(|file| uses.insert(file, by.clone())) {
            let clash =
                Error::config(format!("{by} would overwrite {other}, which is the same file"));
            return Err(clash.with_remedy("write to another file"));
        }
    }
    Ok(())
}

/// Whether the two paths lead to one file.
pub(crate) fn is_same(one: &Path, other: &Path) -> bool {
    identify(one).is_some_and(|one| Some(one) == identify(other))
}

/// `None` for a device such as `/dev/null`, which can be shared, and for a path that leads nowhere.
fn identify(path: &Path) -> Option<Identity> {
    if let Ok(file) = fs::metadata(path) {
        return (!file.file_type().is_char_device())
            .then(|| Identity::Existing { device: file.dev(), inode: file.ino() });
    }
    let follow = |link: &PathBuf| Some(link.parent()?.join(fs::read_link(link).ok()?));
    let target =
        std::iter::successors(std::path::absolute(path).ok(), follow).take(MAX_LINKS).last()?;
    Some(Identity::Future(target.parent()?.canonicalize().ok()?.join(target.file_name()?)))
}
