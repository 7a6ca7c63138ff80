//! Ranges of one kind, from a flag or from a file.

use std::path::Path;

use pollmode::{Error, Result};

use super::range::{Kind, Range};
use crate::text::file;
use crate::values::Parsed;

/// The most ranges in a list.
const MOST_RANGES: usize = 4_000_000;
/// The most characters of a wrong line that a message repeats.
const MOST_SHOWN: usize = 100;

/// The ends of each range. IPv4 and ports take a quarter of the room, so that more of them stay in the caches.
#[derive(Clone, Debug)]
enum Ends {
    Narrow(Vec<[u32; 2]>),
    Wide(Vec<[u128; 2]>),
}

/// At least one range.
#[derive(Clone, Debug)]
pub struct List {
    pub kind: Kind,
    ends: Ends,
    /// How many values the ranges have, counting repeats. It saturates.
    pub count: u128,
    /// What the user wrote, or the file's name.
    pub origin: String,
}

impl List {
    pub fn of_ports(text: &str) -> Parsed<Self> {
        Self::parse(text, Range::of_ports)
    }

    pub fn of_addresses(text: &str) -> Parsed<Self> {
        Self::parse(text, Range::of_addresses)
    }

    /// Ranges that are separated by commas.
    fn parse(text: &str, range: fn(&str) -> Parsed<Range>) -> Parsed<Self> {
        let mut list = None;
        for part in text.split(',') {
            range(part).and_then(|range| Self::add(&mut list, range, text)).map_err(|cause| {
                if part == text { cause } else { format!("`{}`: {cause}", shown(part)) }
            })?;
        }
        Ok(list.expect("any text has a first part"))
    }

    /// A file with a range on each line. `#` begins a comment.
    pub fn read(path: &Path, range: fn(&str) -> Parsed<Range>) -> Result<Self> {
        let name = format!("`{}`", shown(&path.to_string_lossy()));
        let (_, text) = file::read(path).map_err(|error| {
            Error::config(format!("cannot read {name}: {error}")).with_remedy("name a file of text")
        })?;
        let mut list = None;
        for (number, line) in file::lines(&text) {
            let line = String::from_utf8_lossy(line);
            // Files that were joined by `cat` have byte-order marks inside.
            let is_blank = |c: char| c.is_whitespace() || c == '\u{feff}';
            let entry = line.split('#').next().unwrap_or_default().trim_matches(is_blank);
            if entry.is_empty() {
                continue;
            }
            let added = range(entry)
                .map_err(|cause| likely_mistake(entry, range).map_or(cause, str::to_owned))
                .and_then(|range| Self::add(&mut list, range, &name));
            added.map_err(|cause| {
                Error::config(format!("{name}, line {number}: `{}`: {cause}", shown(entry)))
            })?;
        }
        list.ok_or_else(|| {
            Error::config(format!("{name} lists nothing")).with_remedy("put a value on each line")
        })
    }

    fn add(
        list: &mut Option<Self>,
        Range { kind, first, last }: Range,
        origin: &str,
    ) -> Parsed<()> {
        let list = list.get_or_insert_with(|| {
            let ends = if kind == Kind::Ipv6 { Ends::Wide(vec![]) } else { Ends::Narrow(vec![]) };
            Self { kind, ends, count: 0, origin: origin.to_owned() }
        });
        if kind != list.kind {
            return Err(format!(
                "it is {kind}, and those before it are {}; give all addresses in one version",
                list.kind
            ));
        }
        if list.len() == MOST_RANGES {
            return Err(format!("a list has at most {MOST_RANGES} entries; join some into ranges"));
        }
        match &mut list.ends {
            Ends::Narrow(ends) => ends.push([first as u32, last as u32]),
            Ends::Wide(ends) => ends.push([first, last]),
        }
        list.count = list.count.saturating_add(last - first).saturating_add(1);
        Ok(())
    }

    /// How many ranges.
    #[inline]
    pub fn len(&self) -> usize {
        match &self.ends {
            Ends::Narrow(ends) => ends.len(),
            Ends::Wide(ends) => ends.len(),
        }
    }

    /// The first and the last value of range `index`.
    #[inline(always)]
    pub fn ends(&self, index: usize) -> [u128; 2] {
        match &self.ends {
            Ends::Narrow(ends) => ends[index].map(u128::from),
            Ends::Wide(ends) => ends[index],
        }
    }

    pub fn first(&self) -> u128 {
        self.ends(0)[0]
    }
}

/// What is wrong with the file, where a line that is no range shows that.
fn likely_mistake(entry: &str, range: fn(&str) -> Parsed<Range>) -> Option<&'static str> {
    let first_column = entry.split([' ', '\t', ',', ';']).next().unwrap_or_default();
    if entry.contains('\0') {
        Some("this is not text, or is UTF-16 with no byte-order mark; save it as UTF-8")
    } else if !entry.contains('-') && range(first_column).is_ok() {
        Some("more follows its first value; put one value on each line, and `#` before a comment")
    } else {
        None
    }
}

/// The start of `text`, with all that is invisible or could affect the terminal escaped.
fn shown(text: &str) -> String {
    let escaped =
        |c: char| if "\"'\\".contains(c) { c.into() } else { c.escape_debug().to_string() };
    text.chars().take(MOST_SHOWN).map(escaped).collect()
}
