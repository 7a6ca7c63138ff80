//! No file that is written may also be read, or written twice, under any name.

use std::collections::HashMap;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use super::PortPlan;
use crate::Result;
use crate::base::error::refuse;
use crate::base::paths::{identify, identify_input, input_metadata, is_read_once, output_path};
use crate::driver::{Arg, ArgKind, Args};

/// `read` and `reserved` are the files that the program itself reads and writes.
pub(crate) fn check(ports: &[PortPlan], read: &[PathBuf], reserved: &[PathBuf]) -> Result<()> {
    let named = |kind| {
        ports.iter().filter(|port| !port.is_closed).flat_map(move |port| {
            let files = port.args.with_members().flat_map(Args::given).filter(move |&(arg, _)| {
                arg.kind == kind || (kind == ArgKind::InputFile && *arg == Arg::SECRET_FILE)
            });
            files.map(move |(arg, path)| {
                (port, Path::new(path), format!("`{}={path}` of {}", arg.name, port.name))
            })
        })
    };
    let (mut uses, mut streams) = (HashMap::new(), HashMap::new());
    let inputs = || named(ArgKind::InputFile).map(|(_, path, by)| (path, by)).chain(unnamed(read));
    for (path, by) in inputs() {
        let Some(file) = identify_input(path) else { continue };
        if let Some(other) = streams.insert(file.clone(), by.clone()).filter(|_| is_read_once(path))
        {
            let cause = format!("{other} and {by} would each get a part of one stream");
            return refuse(cause, "save it to a file, which can be read twice");
        }
        // A pipe holds nothing to overwrite, so one port may feed another through it.
        if !input_metadata(path).is_ok_and(|file| file.file_type().is_fifo()) {
            uses.insert(file, by);
        }
    }
    let outputs = named(ArgKind::OutputFile).map(|(port, path, by)| (claimed(port, path), by));
    let outputs: Vec<_> =
        outputs.chain(unnamed(reserved).map(|(path, by)| (path.to_owned(), by))).collect();
    for (port, path, by) in named(ArgKind::OutputFile) {
        let Some(series) = port.driver.series(&port.args, path) else { continue };
        let mut others = inputs().chain(outputs.iter().map(|(path, by)| (&**path, by.clone())));
        if let Some((_, other)) = others.find(|(path, _)| series.contains(path)) {
            let cause = format!("{by} would take {other} for one of its rotating files");
            return refuse(cause, "write under another name, or to another folder");
        }
    }
    for (path, by) in outputs {
        if let Some(other) = identify(&path).and_then(|file| uses.insert(file, by.clone())) {
            let cause = format!("{by} would overwrite {other}, which is the same file");
            return refuse(cause, "write to another file");
        }
    }
    Ok(())
}

fn unnamed(paths: &[PathBuf]) -> impl Iterator<Item = (&Path, String)> {
    paths.iter().map(|path| (path.as_path(), format!("`{}`", path.display())))
}

/// The inputs or the outputs of `port`.
pub(crate) fn of(port: &PortPlan, kind: ArgKind) -> impl Iterator<Item = &Path> {
    let all = port.args.with_members().flat_map(Args::given);
    all.filter(move |(arg, _)| arg.kind == kind).map(|(_, path)| Path::new(path))
}

/// The file that no other output may have while `port` writes `output`.
pub(crate) fn claimed(port: &PortPlan, output: &Path) -> PathBuf {
    port.driver
        .series(&port.args, output)
        .map_or_else(|| output_path(output).to_owned(), |series| series.lock_path())
}
