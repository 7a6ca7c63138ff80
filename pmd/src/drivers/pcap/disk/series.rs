//! The names of rotating files: `link.pcap` stands for `link-20260131T081500.123456Z.pcap` and its like.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};
use std::{fs, io};

use super::encoding::Encoding;
use super::settings::rotates;
use crate::base::paths;
use crate::driver::{Args, FileSeries};
use crate::drivers::pcap::TX_PCAP;

const UNFINISHED: &str = ".part";
/// The end of the year 9999, after which names would no longer sort.
const LATEST: Duration = Duration::from_micros(253_402_300_799_999_999);

/// The files of one rotating output, in any encoding and of any run.
#[derive(Clone)]
pub(crate) struct Series {
    folder: PathBuf,
    stem: String,
}

/// One of them. They sort by age.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Member {
    /// When it was begun, in whole microseconds since 1970.
    pub(super) time: Duration,
    pub(super) encoding: Encoding,
    pub(super) is_finished: bool,
}

impl Series {
    /// The series that the output `name` stands for, if a port with `args` rotates its files.
    pub(crate) fn of(args: &Args, name: &Path) -> Option<Self> {
        rotates(args).then(|| Self::new(name))
    }

    /// Every series of a port with `args`.
    pub(super) fn all(args: &Args) -> impl Iterator<Item = Self> {
        let outputs = args.given().filter(|(arg, _)| **arg == TX_PCAP);
        outputs.filter_map(|(_, name)| Self::of(args, name.as_ref()))
    }

    pub(super) fn new(name: &Path) -> Self {
        // The working directory may change while it is written.
        let path = std::path::absolute(name).unwrap_or_else(|_| name.to_owned());
        let stem =
            Encoding::split(&path.file_name().unwrap_or_default().to_string_lossy()).0.to_owned();
        Self { folder: path.parent().unwrap_or(&path).to_owned(), stem }
    }

    pub(super) fn folder(&self) -> &Path {
        &self.folder
    }

    pub(super) fn path(&self, member: Member) -> PathBuf {
        self.folder.join(self.name(member))
    }

    fn name(&self, member: Member) -> String {
        let time = humantime::format_rfc3339_micros(UNIX_EPOCH + member.time).to_string();
        let state = if member.is_finished { "" } else { UNFINISHED };
        format!(
            "{}-{}{}{state}",
            self.stem,
            time.replace(['-', ':'], ""),
            member.encoding.extension()
        )
    }

    /// Only a name that [`name`](Self::name) could have made is that of a member.
    fn parse(&self, name: &OsStr) -> Option<Member> {
        let rest = name.to_str()?.strip_prefix(&self.stem)?.strip_prefix('-')?;
        let (rest, is_finished) =
            rest.strip_suffix(UNFINISHED).map_or((rest, true), |rest| (rest, false));
        let (time, encoding) = Encoding::split(rest);
        let [year, month, day_and_hour, minute] =
            [0..4, 4..6, 6..11, 11..13].map(|part| time.get(part));
        let time =
            format!("{}-{}-{}:{}:{}", year?, month?, day_and_hour?, minute?, time.get(13..)?);
        let time = humantime::parse_rfc3339(&time).ok()?.duration_since(UNIX_EPOCH).ok()?;
        let member = Member { time, encoding, is_finished };
        (time <= LATEST && *name == *self.name(member)).then_some(member)
    }

    /// Its regular files, the oldest first.
    pub(super) fn members(&self) -> io::Result<Vec<Member>> {
        let mut members = Vec::new();
        for entry in fs::read_dir(&self.folder)? {
            let entry = entry?;
            let member = self.parse(&entry.file_name());
            members.extend(member.filter(|_| entry.file_type().is_ok_and(|kind| kind.is_file())));
        }
        members.sort_unstable();
        Ok(members)
    }
}

impl FileSeries for Series {
    fn lock_path(&self) -> PathBuf {
        self.folder.join(format!(".{}.lock", self.stem))
    }

    fn contains(&self, path: &Path) -> bool {
        let path = path.canonicalize().unwrap_or_else(|_| path.to_owned());
        let member = path.file_name().and_then(|name| self.parse(name));
        member.is_some_and(|member| paths::is_same(&path, &self.path(member)))
    }
}

impl Member {
    /// A new file, which sorts after one of the time `newest` even if the clock has stepped back.
    pub(super) fn after(newest: Duration, now: Duration, encoding: Encoding) -> io::Result<Self> {
        let now = Duration::new(now.as_secs(), now.subsec_micros() * 1000);
        let time = now.max(newest + Duration::from_micros(1));
        if time > LATEST {
            return Err(io::Error::other("no name sorts after that of its newest file"));
        }
        Ok(Self { time, encoding, is_finished: false })
    }

    pub(super) fn finished(self) -> Self {
        Self { is_finished: true, ..self }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_its_own_names_are_members() {
        let series = Series::new("/captures/link.pcapng.zst".as_ref());
        let is_member = |name: &str| series.parse(name.as_ref()).is_some();
        for extension in ["pcap", "pcapng", "pcap.zst", "pcapng.zst", "pcap.part"] {
            assert!(is_member(&format!("link-20260131T081500.000001Z.{extension}")));
        }
        for other in [
            "link.pcap",
            "link-20260131T081500Z.pcap",
            "link-20260131T081500.000001Z",
            "link-20260131T081500.000001Z.zst",
            "link-20260131T081500.000001Z.pcap.gz",
            "link-20260231T081500.000001Z.pcap",
            "link-2-20260131T081500.000001Z.pcap",
            "link-202é0131T081500.000001Z.pcap",
            "uplink-20260131T081500.000001Z.pcap",
        ] {
            assert!(!is_member(other), "{other}");
        }
    }

    #[test]
    fn names_sort_in_order_when_the_clock_stands_still_or_steps_back() {
        let (series, mut newest) = (Series::new("link".as_ref()), Duration::ZERO);
        let names = [100, 100, 100, 7, 0, 101].map(|seconds| {
            let member =
                Member::after(newest, Duration::new(seconds, 999), Encoding::default()).unwrap();
            newest = member.time;
            assert_eq!(series.parse(series.name(member).as_ref()), Some(member));
            series.name(member.finished())
        });
        assert!(names.is_sorted_by(|one, next| one < next));
        assert_eq!(names[5], "link-19700101T000141.000000Z.pcap");
    }
}
