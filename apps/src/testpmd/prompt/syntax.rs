//! Reading a line against a command's syntax.
//!
//! A syntax is words. `a|b` is a choice, a word in capitals is a [value](Kind), words in square brackets
//! at the end may be left out, and `...` after them repeats the last two.

use std::ops::Range;
use std::str::FromStr;

use clap::ValueEnum;
use pollmode::RssFields;
use pollmode::flow::{ParseRuleError, Rule, StoredHeaders};
use pollmode::header::MacAddr;

use super::CommandError;
use crate::modes::Mode;
use crate::testpmd::offloads;
use crate::values;

/// The kind of value that a word in capitals stands for.
enum Kind {
    Number(u64, u64),
    Keyword(Vec<String>),
    Text(&'static str, fn(&str) -> bool),
}

impl Kind {
    fn of(name: &str) -> Option<Self> {
        Some(match name {
            "PORT" | "MEMBER" => Self::Text("a port", |word| number(word).is_some()),
            "QUEUE" => Self::Text("a queue", |word| number(word).is_some()),
            "LEVEL" => Self::Number(0, u8::MAX.into()),
            "BURST" => Self::Number(1, pollmode::limits::MAX_BURST as u64),
            "N" | "VLAN" | "MSS" => Self::Number(0, u16::MAX.into()),
            "LENGTH" => Self::Number(64, u16::MAX.into()),
            "BONDMODE" => Self::Number(0, 4),
            "ID" | "TIMES" | "MICROSECONDS" | "MILLISECONDS" => Self::Number(0, u32::MAX.into()),
            "MODE" => Self::Keyword(Mode::value_variants().iter().map(Mode::to_string).collect()),
            "TYPE" => {
                Self::Keyword(RssFields::NAMES.iter().map(|(name, _)| (*name).to_owned()).collect())
            }
            "MAC" => Self::Text("a MAC address", |word| word.parse::<MacAddr>().is_ok()),
            "LIST" => Self::Text("a list such as 0,2-3", |word| values::list(word).is_ok()),
            "MASK" => Self::Text("a mask such as 0x3", |word| values::mask(word).is_ok()),
            "LENGTHS" => {
                Self::Text("lengths such as 64 or 1024,476", |word| values::lengths(word).is_ok())
            }
            "KEY" => Self::Text("80 hexadecimal digits, or 104", |word| {
                !word.is_empty()
                    && word
                        .trim_start_matches("0x")
                        .chars()
                        .all(|c| c.is_ascii_hexdigit() || c == ':')
            }),
            "SIZES" => Self::Text("lengths such as 34,0", |word| values::sizes(word).is_ok()),
            "RX_OFFLOAD" => Self::Keyword(offloads::RX.map(|(name, _)| name.to_owned()).into()),
            "TX_OFFLOAD" => {
                let names =
                    offloads::CHECKSUMS.iter().map(|(name, ..)| *name).chain(["multi_segs"]);
                Self::Keyword(names.map(str::to_owned).collect())
            }
            "ENTRIES" => {
                Self::Text("entries such as (0,1),(1,0)", |word| groups::<2>(word).is_some())
            }
            "MASKS" => Self::Text("masks such as (0xff,0xff)", |word| masks(word).is_some()),
            "TOPIC" => Self::Text("a word of a command", |word| !word.is_empty()),
            "FILE" => Self::Text("a file", |word| !word.is_empty()),
            "DEVICE" => Self::Text("a device such as net_null1", |word| !word.is_empty()),
            _ => return None,
        })
    }

    fn accepts(&self, word: &str) -> bool {
        match self {
            Self::Number(least, most) => {
                number(word).is_some_and(|number| (*least..=*most).contains(&number))
            }
            Self::Keyword(keywords) => keywords.iter().any(|keyword| keyword == word),
            Self::Text(_, accepts) => accepts(word),
        }
    }

    fn expected(self) -> Vec<String> {
        match self {
            Self::Number(least, most) => vec![format!("<{least} to {most}>")],
            Self::Keyword(keywords) => keywords,
            Self::Text(description, _) => vec![format!("<{description}>")],
        }
    }
}

/// The arguments of a line that matches a command's syntax.
pub struct Arguments<'a> {
    line: &'a str,
    /// Each word's bytes, by the name that the syntax has for it.
    named: Vec<(&'static str, Range<usize>)>,
}

/// Where a line stops matching a syntax, and what was expected there. A kind of value is in angle brackets.
pub struct Mismatch {
    pub span: Range<usize>,
    pub expected: Vec<String>,
    pub is_unsupported: bool,
}

/// The bytes of the first word from `start` on. If there is none, they are empty and at the end.
pub fn next_word(line: &str, start: usize) -> Range<usize> {
    let rest = line[start..].trim_start();
    let start = line.len() - rest.len();
    start..start + rest.find(char::is_whitespace).unwrap_or(rest.len())
}

impl<'a> Arguments<'a> {
    pub fn parse(syntax: &'static str, line: &'a str) -> Result<Self, Mismatch> {
        Self::read(syntax, line, true)
    }

    /// What may follow `line`, if it begins as `syntax` does.
    pub fn continuations(syntax: &'static str, line: &'a str) -> Vec<String> {
        let mismatch =
            Self::read(syntax, line, false).err().filter(|mismatch| mismatch.span.is_empty());
        mismatch.map(|mismatch| mismatch.expected).unwrap_or_default()
    }

    fn read(syntax: &'static str, line: &'a str, may_end_early: bool) -> Result<Self, Mismatch> {
        let mut parsed = Self { line, named: Vec::new() };
        let repeated = syntax
            .strip_suffix("...")
            .and_then(|start| start.rfind('['))
            .map(|start| &syntax[start..]);
        let tokens = syntax
            .split(' ')
            .chain(repeated.into_iter().flat_map(|group| group.split(' ').cycle()));
        let mut span = next_word(line, 0);
        for token in tokens {
            let word = &line[span.clone()];
            if token == "RULE" {
                return parsed.with_rest(token, span.start, |text| text.parse::<Rule>().map(drop));
            } else if token == "HEADERS" {
                // They begin with the command's second word, which says what they are.
                let start = parsed.named[1].1.start;
                return parsed.with_rest(token, start, |text| StoredHeaders::default().set(text));
            }
            if word.is_empty() && may_end_early && token.starts_with('[') {
                break;
            }
            let choices = || token.trim_matches(['[', ']', '.']).split('|');
            let fits =
                |choice: &&str| Kind::of(choice).map_or(*choice == word, |kind| kind.accepts(word));
            let Some(name) = choices().find(fits) else {
                let expected = |choice: &str| {
                    Kind::of(choice).map_or_else(|| vec![choice.to_owned()], Kind::expected)
                };
                return Err(Mismatch {
                    span,
                    expected: choices().flat_map(expected).collect(),
                    is_unsupported: false,
                });
            };
            // A file's name may have spaces.
            if name == "FILE" {
                span.end = line.trim_end().len();
            }
            parsed.named.push((name, span.clone()));
            span = next_word(line, span.end);
        }
        if span.is_empty() {
            Ok(parsed)
        } else {
            Err(Mismatch { span, expected: Vec::new(), is_unsupported: false })
        }
    }

    /// Takes the line from `start` on for `name`, if it passes `check`.
    fn with_rest(
        mut self,
        name: &'static str,
        start: usize,
        check: fn(&str) -> Result<(), ParseRuleError>,
    ) -> Result<Self, Mismatch> {
        self.named.push((name, start..self.line.len()));
        check(&self.line[start..]).map_err(|error| Mismatch {
            span: start + error.span.start..start + error.span.end,
            expected: error.expected.iter().map(|&word| word.to_owned()).collect(),
            is_unsupported: error.is_unsupported,
        })?;
        Ok(self)
    }

    /// Whether the line has the keyword or the value `name`.
    pub fn has(&self, name: &str) -> bool {
        self.spans(name).next().is_some()
    }

    pub fn spans(&self, name: &str) -> impl Iterator<Item = Range<usize>> {
        self.named.iter().filter(move |(other, _)| *other == name).map(|(_, span)| span.clone())
    }

    pub fn span(&self, name: &str) -> Range<usize> {
        self.spans(name).next().unwrap_or(0..0)
    }

    /// The word for `name`, or nothing if the line has none.
    pub fn text(&self, name: &str) -> &'a str {
        &self.line[self.span(name)]
    }

    /// The numbers for `name`. The syntax bounds all but ports and queues, which can then be too large to exist.
    pub fn numbers(&self, name: &str) -> impl Iterator<Item = u64> {
        self.spans(name).filter_map(|span| number(&self.line[span]))
    }

    pub fn number(&self, name: &str) -> u64 {
        self.numbers(name).next().unwrap_or(0)
    }

    pub fn value<T: FromStr<Err: std::fmt::Display>>(&self, name: &str) -> Result<T, CommandError> {
        self.text(name).parse().map_err(|error| self.wrong(name, error))
    }

    /// The numbers of a `LIST`, a `MASK` or `LENGTHS`, whichever the line has.
    pub fn list(&self) -> Vec<usize> {
        let lists = [
            values::list(self.text("LIST")),
            values::mask(self.text("MASK")),
            values::lengths(self.text("LENGTHS")),
        ];
        lists.into_iter().flatten().flat_map(|numbers| numbers.0).collect()
    }

    pub fn rule(&self, stored: &StoredHeaders) -> Rule {
        Rule::parse_with(self.text("RULE"), stored).expect("the syntax has checked it")
    }

    /// The word that follows the keyword `name`, if the line has that.
    pub fn word_after(&self, name: &str) -> Option<&'a str> {
        self.spans(name).next().map(|span| &self.line[next_word(self.line, span.end)])
    }

    /// An error that points at the word for `name`.
    pub fn wrong(&self, name: &str, advice: impl std::fmt::Display) -> CommandError {
        CommandError::bad_arguments(self.span(name), advice)
    }
}

fn number(word: &str) -> Option<u64> {
    let (digits, radix) = word.strip_prefix("0x").map_or((word, 10), |digits| (digits, 16));
    u64::from_str_radix(digits, radix).ok()
}

pub fn masks(word: &str) -> Option<Vec<u64>> {
    word.strip_prefix('(')?.strip_suffix(')')?.split(',').map(number).collect()
}

/// Groups of `N` numbers in parentheses, with or without commas between them.
pub fn groups<const N: usize>(word: &str) -> Option<Vec<[u64; N]>> {
    let group = |text: &str| masks(text.trim_start_matches(','))?.try_into().ok();
    word.split_inclusive(')')
        .map(group)
        .collect::<Option<Vec<_>>>()
        .filter(|groups| !groups.is_empty())
}
