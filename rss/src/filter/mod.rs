//! Filters in tcpdump's language, or as flow patterns.

mod bpf;
mod columns;
mod graph;
mod libpcap;
mod set;

use std::fmt;
use std::ops::Range;
use std::str::FromStr;
use std::sync::Arc;

use pollmode_mbuf::Mbuf;
pub use set::{BATCH, FilterSet, bits};

use crate::flow::{PatternFilter, parse_pattern};

/// The items that are also whole filters of tcpdump's, which unlike a pattern does not look behind a VLAN tag.
const IN_BOTH_LANGUAGES: [&str; 10] =
    ["esp", "geneve", "icmp", "icmp6", "mpls", "pppoes", "sctp", "tcp", "udp", "vlan"];

/// Selects packets. It is parsed from tcpdump's language, as `udp port 53`, or from a flow pattern, as
/// `eth / ipv4 / udp dst is 53`.
///
/// The host's libpcap compiles tcpdump's language, and is loaded for that. As in tcpdump, a name is looked up then.
#[derive(Clone)]
pub struct Filter {
    text: String,
    test: Test,
}

#[derive(Clone)]
enum Test {
    Pattern(PatternFilter),
    Program(Arc<[bpf::Instruction]>),
}

/// Why a text is no [`Filter`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
#[non_exhaustive]
pub struct FilterError {
    /// The bytes of the text that are at fault, or else all.
    pub span: Range<usize>,
    message: String,
}

impl Filter {
    /// Whether it selects `packet`.
    pub fn passes(&self, packet: &Mbuf) -> bool {
        match &self.test {
            Test::Pattern(pattern) => pattern.passes(packet.data()),
            Test::Program(program) => {
                bpf::run(program, packet.wire_len(), |at, bytes| packet.read_at(at, bytes).ok())
            }
        }
    }

    /// Likewise for a whole frame.
    #[doc(hidden)]
    pub fn passes_frame(&self, frame: &[u8]) -> bool {
        match &self.test {
            Test::Pattern(pattern) => pattern.passes(frame),
            Test::Program(program) => bpf::run(program, frame.len(), |at, bytes| {
                frame.get(at..at + bytes.len()).map(|found| bytes.copy_from_slice(found))
            }),
        }
    }
}

impl FromStr for Filter {
    type Err = FilterError;

    fn from_str(text: &str) -> Result<Self, FilterError> {
        let whole = |message| FilterError { span: 0..text.len(), message };
        let compile = || libpcap::compile(text).map(|program| Test::Program(program.into()));
        let test = match parse_pattern(text) {
            Ok(_) if IN_BOTH_LANGUAGES.contains(&text.trim()) => compile().map_err(whole)?,
            Ok(pattern) => {
                let filter = PatternFilter::new(&pattern).map_err(|why| whole(why.to_string()))?;
                Test::Pattern(filter.with_first_fragments())
            }
            Err(error) if is_meant_as_pattern(text, error.span.start) => {
                let is_misspelt =
                    text.split_whitespace().any(|word| matches!(word, "and" | "or" | "not"));
                let hint = if is_misspelt {
                    ". In tcpdump's language, write `ether`, `ip` and `ip6`"
                } else {
                    ""
                };
                return Err(FilterError { message: format!("{error}{hint}"), span: error.span });
            }
            Err(error) if text.split_whitespace().count() == 1 => {
                compile().map_err(|why| whole(format!("{why}. As a flow pattern, {error}")))?
            }
            Err(_) => compile().map_err(whole)?,
        };
        Ok(Self { text: text.to_owned(), test })
    }
}

/// Whether what was `understood` of `text` has a word that tcpdump lacks. libpcap would look such a word up as a host.
fn is_meant_as_pattern(text: &str, understood: usize) -> bool {
    let mut words = text[..understood].split_whitespace();
    words.any(|word| ["/", "eth", "ipv4", "ipv6", "is", "spec"].contains(&word))
}

/// Two filters are the same if their texts are, and have been compiled alike.
impl PartialEq for Filter {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
            && match (&self.test, &other.test) {
                (Test::Program(one), Test::Program(other)) => one == other,
                _ => true,
            }
    }
}

impl Eq for Filter {}

impl fmt::Display for Filter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl fmt::Debug for Filter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Filter").field(&self.text).finish()
    }
}
