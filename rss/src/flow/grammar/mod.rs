//! Rules in the words of testpmd's `flow create`.

mod actions;
mod headers;

use std::fmt;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::ops::Range;
use std::str::FromStr;

pub use headers::StoredHeaders;
use pollmode_mbuf::header::MacAddr;

use super::field::{FIELDS, FieldInfo, Test};
use super::{Condition, Field, Layer, Rule};

/// Words of DPDK's grammar that have no meaning here.
const UNSUPPORTED: &str = "user_id any raw invert gtpc gtp_psc ah pppoed ecpri meta tag port_id \
    represented_port port_representor ipv6_ext has_vlan has_more_vlan fragment_offset packet_id length passthru pf vf \
    mtr_id sample security set_tag set_meta nvgre_encap key key_len identifier add sub dst_level dst_offset";

/// Where a rule's text goes wrong, and what may stand there.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ParseRuleError {
    /// The bytes of the wrong word. If the text ends too early, this is empty and at its end.
    pub span: Range<usize>,
    /// The words that may stand there. A kind of value is in angle brackets.
    pub expected: Vec<&'static str>,
    /// Whether DPDK knows the word, and pollmode lacks what it stands for.
    pub is_unsupported: bool,
    word: String,
}

impl fmt::Display for ParseRuleError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.word.as_str(), self.is_unsupported) {
            ("", _) => write!(f, "the rule ends too early")?,
            (word, true) => write!(f, "`{word}` is not supported")?,
            (word, false) => write!(f, "`{word:.40}` cannot stand there")?,
        }
        match &self.expected[..] {
            [] => write!(f, "; the rule has ended"),
            expected => write!(f, "; expected: {}", expected.join(", ")),
        }
    }
}

impl std::error::Error for ParseRuleError {}

type Parsed<T> = Result<T, ParseRuleError>;

impl FromStr for Rule {
    type Err = ParseRuleError;

    /// Reads `[group N] [priority N] ingress|egress pattern ITEM / ... / end actions ACTION / ... / end`.
    fn from_str(text: &str) -> Parsed<Self> {
        Self::parse_with(text, &StoredHeaders::default())
    }
}

impl Rule {
    /// Reads a rule whose actions may refer to `stored` headers.
    #[doc(hidden)]
    pub fn parse_with(text: &str, stored: &StoredHeaders) -> Result<Self, ParseRuleError> {
        Self::read(Words::new(text), stored)
    }

    /// Reads a rule that calls ports by these `names`. Each gets its position for its id.
    #[doc(hidden)]
    pub fn parse_among(text: &str, names: &[&str]) -> Result<Self, ParseRuleError> {
        Self::read(Words { port_names: Some(names), ..Words::new(text) }, &StoredHeaders::default())
    }

    fn read(mut words: Words<'_>, stored: &StoredHeaders) -> Parsed<Self> {
        let (mut rule, mut has_direction, mut transfers) = (Self::new([], []), false, false);
        loop {
            if words.accept("group") {
                rule.group = words.number()?;
            } else if words.accept("priority") {
                rule.priority = words.number()?;
            } else if !has_direction && let Some(direction) = words.choice(&["ingress", "egress"]) {
                (has_direction, rule.egress) = (true, direction == "egress");
            } else if !transfers && words.accept("transfer") {
                // DPDK wants this word for a rule that sends to a port. It is an ingress rule.
                transfers = true;
            } else if (has_direction || transfers) && words.accept("pattern") {
                break;
            } else {
                return Err(words.error());
            }
        }
        while !words.accept("end") {
            words.item(&mut rule.pattern)?;
            words.expect("/")?;
        }
        words.expect("actions")?;
        while !words.accept("end") {
            words.action(&mut rule.actions, stored)?;
            words.expect("/")?;
        }
        words.end(rule)
    }
}

/// Reads the `ITEM / ITEM` of a rule's pattern. The `/ end` may be left out.
pub fn parse_pattern(text: &str) -> Result<Vec<Condition>, ParseRuleError> {
    let (mut words, mut pattern) = (Words::new(text), Vec::new());
    while !words.span.is_empty() && !words.accept("end") {
        words.item(&mut pattern)?;
        if !words.span.is_empty() {
            words.expect("/")?;
        }
    }
    words.end(pattern)
}

/// The `spec`, `last` and `mask` given for one field.
#[derive(Default)]
struct Terms {
    spec: u128,
    mask: Option<u128>,
    last: u128,
}

/// A cursor over the words. It remembers what was expected at the current one, for the error.
struct Words<'a> {
    text: &'a str,
    span: Range<usize>,
    tried: Vec<&'static str>,
    port_names: Option<&'a [&'a str]>,
}

impl<'a> Words<'a> {
    fn new(text: &'a str) -> Self {
        let mut words = Self { text, span: 0..0, tried: Vec::new(), port_names: None };
        words.advance();
        words
    }

    fn word(&self) -> &'a str {
        &self.text[self.span.clone()]
    }

    fn advance(&mut self) {
        let rest = self.text[self.span.end..].trim_start();
        let start = self.text.len() - rest.len();
        self.span = start..start + rest.find(char::is_whitespace).unwrap_or(rest.len());
        self.tried.clear();
    }

    fn error(&self) -> ParseRuleError {
        ParseRuleError {
            span: self.span.clone(),
            expected: self.tried.clone(),
            is_unsupported: UNSUPPORTED.split_whitespace().any(|word| word == self.word()),
            word: self.word().to_owned(),
        }
    }

    /// Takes the word if `read` makes something of it.
    fn take<T>(&mut self, name: &'static str, read: impl FnOnce(&str) -> Option<T>) -> Option<T> {
        self.tried.push(name);
        read(self.word()).inspect(|_| self.advance())
    }

    fn accept(&mut self, keyword: &'static str) -> bool {
        self.take(keyword, |word| (word == keyword).then_some(())).is_some()
    }

    fn expect(&mut self, keyword: &'static str) -> Parsed<()> {
        if self.accept(keyword) { Ok(()) } else { Err(self.error()) }
    }

    fn choice(&mut self, keywords: &[&'static str]) -> Option<&'static str> {
        keywords.iter().copied().find(|keyword| self.accept(keyword))
    }

    /// Gives `result` if the text has ended.
    fn end<T>(&self, result: T) -> Parsed<T> {
        if self.span.is_empty() { Ok(result) } else { Err(self.error()) }
    }

    /// A number of so many bits.
    fn bounded(&mut self, bits: u32) -> Option<u128> {
        let name = match bits {
            1 => "<0 or 1>",
            3 => "<0 to 7>",
            6 => "<0 to 63>",
            8 => "<0 to 255>",
            12 => "<0 to 4095>",
            16 => "<0 to 65535>",
            20 => "<0 to 1048575>",
            24 => "<0 to 16777215>",
            64 => "<a number of 64 bits>",
            _ => "<0 to 4294967295>",
        };
        self.take(name, |word| integer(word).filter(|value| value >> bits == 0))
    }

    fn number(&mut self) -> Parsed<u32> {
        self.bounded(32).map(|number| number as u32).ok_or_else(|| self.error())
    }

    fn queue(&mut self) -> Option<u16> {
        self.take("<queue>", |word| integer(word)?.try_into().ok())
    }

    /// Items come in the order of their headers, and any may be left out.
    fn item(&mut self, pattern: &mut Vec<Condition>) -> Parsed<()> {
        self.item_among(pattern, |_, _| true)
    }

    fn item_among(
        &mut self,
        pattern: &mut Vec<Condition>,
        is_allowed: impl Fn(Layer, bool) -> bool,
    ) -> Parsed<()> {
        let last = pattern.last().map(|last| (last.layer(), last.is_inner));
        // DPDK has two names for GTP's user data.
        let mut is_next = |layer: Layer| {
            self.accept(layer.name()) || (layer == Layer::Gtpu && self.accept("gtp"))
        };
        let next = Layer::after(last)
            .into_iter()
            .find(|&(layer, is_inner)| is_allowed(layer, is_inner) && is_next(layer));
        let Some((layer, is_inner)) = next else { return self.expect("void") };
        if is_inner && matches!(last, Some((Layer::Ipv4 | Layer::Ipv6, false))) {
            pattern.push(Layer::IpInIp.into());
        }
        let first = pattern.len();
        let mut fields: Vec<_> =
            FIELDS.iter().filter(|info| info.layer == layer).map(|&info| (info, None)).collect();
        while let Some((info, terms)) = fields.iter_mut().find(|(info, _)| self.accept(info.name)) {
            self.term(*info, terms.get_or_insert_default())?;
        }
        pattern.push(layer.into());
        pattern.extend(fields.into_iter().filter_map(|(info, terms)| {
            let Terms { spec, mask, last } = terms?;
            // As in DPDK, a last value of 0 stands for none.
            let last = if last == 0 { spec } else { last };
            Some(Test::of(info, spec..=last, mask.unwrap_or(info.every_bit())))
        }));
        pattern[first..].iter_mut().for_each(|condition| condition.is_inner = is_inner);
        Ok(())
    }

    fn term(&mut self, info: FieldInfo, terms: &mut Terms) -> Parsed<()> {
        if self.accept("is") {
            (terms.spec, terms.mask) = (self.value(info)?, None);
        } else if self.accept("spec") {
            terms.spec = self.value(info)?;
        } else if self.accept("mask") {
            terms.mask = Some(self.value(info)?);
        } else if self.accept("last") {
            terms.last = self.value(info)?;
        } else {
            self.expect("prefix")?;
            let fitting = |word: &str| integer(word).filter(|&len| len <= info.bits.into());
            let len = self.take("<a length within the field's bits>", fitting);
            terms.mask = Some(info.prefix(len.ok_or_else(|| self.error())? as u32));
        }
        Ok(())
    }

    fn value(&mut self, info: FieldInfo) -> Parsed<u128> {
        let number = |word: &str| integer(word).filter(|&value| value <= info.every_bit());
        let value = match info.bits {
            32 if info.is_ipv4_address() => self.take("<IPv4 address>", |word| {
                word.parse::<Ipv4Addr>().map(|ip| ip.to_bits().into()).ok().or_else(|| number(word))
            }),
            48 => self.take("<MAC address>", |word| {
                Some(*Field::ETH_DST.is(word.parse::<MacAddr>().ok()?).test?.values.start())
            }),
            128 => self.take("<IPv6 address>", |word| word.parse().ok().map(Ipv6Addr::to_bits)),
            bits => self.bounded(bits),
        };
        value.ok_or_else(|| self.error())
    }
}

/// A number as C writes it: decimal, hexadecimal after `0x`, or octal after `0`.
fn integer(word: &str) -> Option<u128> {
    let (digits, radix) = match word.as_bytes() {
        [b'0', b'x' | b'X', ..] => (&word[2..], 16),
        [b'0', ..] => (word, 8),
        _ => (word, 10),
    };
    u128::from_str_radix(digits, radix).ok().filter(|_| !digits.starts_with('+'))
}
