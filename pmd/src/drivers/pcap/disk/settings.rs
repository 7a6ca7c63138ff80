//! What a port's arguments say about the files that it writes.

use std::path::Path;
use std::time::Duration;

use super::Series;
use super::encoding::{Encoding, Format};
use crate::base::error::refuse;
use crate::base::paths;
use crate::driver::{Arg, Args};
use crate::drivers::pcap::{
    BUFFER_MIB, COMPRESSION, FORMAT, KEEP_TIME, MAX_FILES, MAX_TOTAL_SIZE, ROTATE_INTERVAL,
    ROTATE_SIZE, SNAPLEN, TX_PCAP,
};
use crate::{Error, Result};

/// Less than this is more likely a count of megabytes, as tcpdump takes it, than one of bytes.
const LEAST_SIZE: u64 = 1024;
const LEAST_INTERVAL: Duration = Duration::from_millis(10);
const USUAL_BUFFER_MIB: u32 = 64;
/// The arguments that give a file a buffer and a thread.
const OF_FILES: [Arg; 7] =
    [ROTATE_SIZE, ROTATE_INTERVAL, MAX_FILES, MAX_TOTAL_SIZE, FORMAT, COMPRESSION, BUFFER_MIB];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Settings {
    pub(super) encoding: Encoding,
    pub(super) rotation: Rotation,
    pub(super) retention: Retention,
    pub(super) snaplen: u32,
    pub(super) keep_time: bool,
}

/// When a file is finished.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Rotation {
    pub(super) size: Option<u64>,
    pub(super) interval: Option<Duration>,
}

/// How much of the finished files is kept.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Retention {
    pub(super) files: Option<u64>,
    pub(super) bytes: Option<u64>,
}

impl Settings {
    /// Those of the output `name`.
    pub(crate) fn new(args: &Args, name: &str) -> Result<Self> {
        let (size, bytes) = (size(args, &ROTATE_SIZE)?, size(args, &MAX_TOTAL_SIZE)?);
        if size.zip(bytes).is_some_and(|(one, all)| one > all) {
            return refuse(
                "`rotate_size` is more than `max_total_size`",
                "make it a fraction of that",
            );
        }
        // A single file is pcap whatever its name, as it is in DPDK.
        let named = if rotates(args) { Encoding::split(name).1 } else { Encoding::default() };
        let format = |word| if word == "pcapng" { Format::Pcapng } else { Format::Pcap };
        Ok(Self {
            encoding: Encoding {
                format: args.text(&FORMAT).map_or(named.format, format),
                is_zstd: args.text(&COMPRESSION).map_or(named.is_zstd, |word| word == "zstd"),
            },
            rotation: Rotation { size: size.or(bytes), interval: interval(args)? },
            retention: Retention { files: args.number(&MAX_FILES).map(u64::from), bytes },
            snaplen: args.number(&SNAPLEN).unwrap_or_default(),
            keep_time: args.is_on(&KEEP_TIME),
        })
    }

    /// Checks the arguments against each other, and against what each output is.
    pub(crate) fn check(args: &Args) -> Result<()> {
        let first_given = |keys: &'static [Arg]| keys.iter().find(|arg| args.is_given(arg));
        if let Some(arg) = first_given(&OF_FILES).filter(|_| !args.is_given(&TX_PCAP)) {
            let cause = format!("`{}` is for a file that is written, and there is none", arg.name);
            return refuse(cause, "add `tx_pcap`, or leave it out");
        }
        if let Some(arg) = first_given(&[MAX_FILES, MAX_TOTAL_SIZE]).filter(|_| !rotates(args)) {
            let cause = format!("`{}` is for files that rotate", arg.name);
            return refuse(cause, "add `rotate_size` or `rotate_interval`");
        }
        for (_, name) in args.given().filter(|(arg, _)| **arg == TX_PCAP) {
            let is_plain = Self::new(args, name)?.encoding == Encoding::default();
            if rotates(args) {
                check_series_name(name, "tx_pcap=", "`rotate_size` and `rotate_interval`")?;
            }
            if !is_plain && is_special(paths::output_path(name.as_ref())) {
                let cause = format!("`tx_pcap={name}` is not a file, so it takes only plain pcap");
                return refuse(
                    cause,
                    "leave out `format` and `compression`, and pipe it through `editcap` or `zstd`",
                );
            }
        }
        Ok(())
    }
}

/// Checks the `name` of rotating files, which follows `key` and rotates because of `limits`.
pub(super) fn check_series_name(name: &str, key: &str, limits: &str) -> Result<()> {
    let path = Path::new(name);
    if name.ends_with('/') || path.is_dir() {
        let example = path.join("link.pcap");
        let remedy = format!("add the start of the files' names, as in `{}`", example.display());
        return refuse(format!("`{key}{name}` is a folder"), remedy);
    }
    if paths::is_standard_output(path) || name == paths::STANDARD_STREAM || is_special(path) {
        let cause = format!("`{key}{name}` is not a file, so it cannot rotate");
        return refuse(cause, format!("name a file, or leave out {limits}"));
    }
    if ["%Y", "%F", "%H", "%T", "%M", "%s"].iter().any(|field| name.contains(field)) {
        let cause = format!("`{key}{name}` has fields of `strftime`, which are not filled in");
        return refuse(cause, "leave them out, since each file's name gets its time");
    }
    Ok(())
}

pub(super) fn rotates(args: &Args) -> bool {
    args.is_given(&ROTATE_SIZE) || args.is_given(&ROTATE_INTERVAL)
}

/// Whether a thread writes those of its outputs that are files.
pub(crate) fn is_buffered(args: &Args) -> bool {
    OF_FILES.iter().any(|arg| args.is_given(arg))
}

/// The memory that the output `name` takes. One that the worker writes has no buffer to speak of.
pub(crate) fn memory(args: &Args, name: &str) -> usize {
    let has_buffer = is_buffered(args) && !is_special(paths::output_path(name.as_ref()));
    if has_buffer { buffer_size(args) } else { 0 }
}

fn is_special(path: &Path) -> bool {
    path.metadata().is_ok_and(|file| !file.is_file())
}

/// The bytes that may wait for each file.
pub(super) fn buffer_size(args: &Args) -> usize {
    (args.number(&BUFFER_MIB).unwrap_or(USUAL_BUFFER_MIB) as usize) << 20
}

/// Whether both write the same series, and differ only in what the next file of a series can follow.
pub(crate) fn have_same_series(one: &Args, other: &Args) -> bool {
    fn fixed(args: &Args) -> impl Iterator<Item = (&Arg, &str)> {
        let may_change = |arg: &Arg| {
            *arg != BUFFER_MIB && OF_FILES.contains(arg) || [SNAPLEN, KEEP_TIME].contains(arg)
        };
        let given = args.given().filter(move |(arg, _)| !may_change(arg));
        given.map(|(arg, value)| {
            (arg, if *arg == TX_PCAP { Encoding::split(value).0 } else { value })
        })
    }
    [one, other].iter().all(|args| Series::all(args).next().is_some())
        && fixed(one).eq(fixed(other))
}

fn size(args: &Args, arg: &Arg) -> Result<Option<u64>> {
    let parse = |text: &str| {
        let size = parse_size::parse_size(text.trim()).ok().filter(|&size| size >= LEAST_SIZE);
        size.ok_or_else(|| invalid(arg, text, "a size of 1KiB or more, such as 500MB or 2GiB"))
    };
    args.text(arg).map(parse).transpose()
}

fn interval(args: &Args) -> Result<Option<Duration>> {
    let parse = |text: &str| {
        let time = humantime::parse_duration(text).ok().filter(|&time| time >= LEAST_INTERVAL);
        time.ok_or_else(|| {
            invalid(&ROTATE_INTERVAL, text, "a time of 10ms or more, such as 30s, 15min or 1h")
        })
    };
    args.text(&ROTATE_INTERVAL).map(parse).transpose()
}

fn invalid(arg: &Arg, text: &str, expected: &str) -> Error {
    Error::config(format!("`{}={text}` is not valid", arg.name))
        .with_remedy(format!("expected {expected}"))
}
