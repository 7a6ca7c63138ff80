//! Rates, as people write and read them.

use std::fmt::{self, Display};
use std::str::FromStr;

/// The bytes of the preamble and of the gap between frames.
pub const WIRE_OVERHEAD: usize = 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rate {
    Frames(f64),
    /// On the wire, with preamble and gap, so that 10 Gb/s fills a 10 Gb/s link.
    Bits(f64),
    Max,
}

impl Rate {
    /// Frames a second, if they have `size` bytes with their FCS. It is infinite for `max`.
    pub fn frames_per_second(self, size: f64) -> f64 {
        match self {
            Self::Frames(frames) => frames,
            Self::Bits(bits) => bits / (8.0 * (size + WIRE_OVERHEAD as f64)),
            Self::Max => f64::INFINITY,
        }
    }
}

impl FromStr for Rate {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const FORM: &str =
            "expected a number above zero and its unit, such as 100kpps or 2.5Gbps, or `max`";
        if text.eq_ignore_ascii_case("max") {
            return Ok(Self::Max);
        }
        if text.ends_with("Bps") {
            return Err("a capital B would be bytes; give bits, as in 2.5Gbps");
        }
        let text = text.to_ascii_lowercase();
        let units =
            [("pps", Self::Frames as fn(f64) -> Self), ("bps", Self::Bits), ("bit/s", Self::Bits)];
        let (number, kind) = units
            .iter()
            .find_map(|(unit, kind)| Some((text.strip_suffix(unit)?, kind)))
            .ok_or(FORM)?;
        let prefixes = [("k", 1e3), ("m", 1e6), ("g", 1e9), ("t", 1e12), ("", 1.0)];
        let value = prefixes.iter().find_map(|(prefix, scale)| {
            Some(number.strip_suffix(prefix)?.trim().parse::<f64>().ok()? * scale)
        });
        value.filter(|value| (1e-3..1e15).contains(value)).map(kind).ok_or(FORM)
    }
}

impl Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Frames(frames) => write!(f, "{}pps", Scaled(frames)),
            Self::Bits(bits) => write!(f, "{}bps with preamble and gap", Scaled(bits)),
            Self::Max => f.write_str("max"),
        }
    }
}

/// A number to four digits, then a space and its prefix. The unit follows.
pub struct Scaled(pub f64);

impl Display for Scaled {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let prefixes = [("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3)];
        let (prefix, scale) =
            prefixes.into_iter().find(|(_, scale)| self.0 >= scale * 0.999_95).unwrap_or(("", 1.0));
        let value = self.0 / scale;
        let decimals = 1 + usize::from(value < 99.995) + usize::from(value < 9.9995);
        write!(f, "{value:.decimals$} {prefix}")
    }
}

/// A rate of frames that have `size` bytes with their FCS, and its bits both ways of counting.
pub fn with_bits(frames: f64, size: f64) -> String {
    let bits = |bytes: f64| Scaled(frames * 8.0 * bytes);
    format!(
        "{}pps, {}bps with preamble and gap, {}bps without",
        Scaled(frames),
        bits(size + WIRE_OVERHEAD as f64),
        bits(size)
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_needs_its_unit() {
        let frames =
            |text: &str| text.parse::<Rate>().map(|rate| rate.frames_per_second(64.0).round());
        assert_eq!(
            ["100kpps", "1.5 Mpps", "7pps", "10Gbps", "672bit/s"].map(frames),
            [1e5, 1.5e6, 7.0, 14_880_952.0, 1.0].map(Ok)
        );
        for wrong in
            ["100", "100k", "pps", "0pps", "-1kpps", "nanpps", "infGbps", "1GBps", "1xpps", ""]
        {
            assert!(frames(wrong).is_err(), "{wrong}");
        }
    }

    #[test]
    fn numbers_keep_four_digits() {
        assert_eq!(
            [0.5, 99_999.0, 999_990.0, 14_880_952.0].map(|value| Scaled(value).to_string()),
            ["0.500 ", "100.0 k", "1.000 M", "14.88 M"]
        );
    }
}
