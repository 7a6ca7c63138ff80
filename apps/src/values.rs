//! The values that flags take.

use std::fmt::Display;
use std::net::Ipv4Addr;
use std::str::FromStr;
use std::time::Duration;

use log::LevelFilter;
use pollmode::header::MacAddr;

pub type Parsed<T> = Result<T, String>;

/// No list or mask reaches further, which keeps `0-4000000000` from filling the memory.
const LARGEST_MEMBER: usize = 4095;
/// Enough to name every member twice.
pub const MOST_NAMED: usize = 2 * (LARGEST_MEMBER + 1);

/// Several numbers that are one flag's value.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Numbers(pub Vec<usize>);

/// Numbers and ranges, such as `0,2-3`, in the order given and each once.
pub fn list(text: &str) -> Parsed<Numbers> {
    let (mut members, mut is_listed, mut named) = (Vec::new(), [false; LARGEST_MEMBER + 1], 0);
    for ends in pollmode::parse_ranges(text, LARGEST_MEMBER) {
        let (first, last) = ends.ok_or_else(|| {
            format!("expected numbers up to {LARGEST_MEMBER} and ranges of them, such as 0,2-3")
        })?;
        named += first.abs_diff(last) + 1;
        if named > MOST_NAMED {
            return Err(format!("expected at most {MOST_NAMED} numbers, counting repeats"));
        }
        let range = first.min(last)..=first.max(last);
        members.extend(range.filter(|&number| !std::mem::replace(&mut is_listed[number], true)));
    }
    Ok(Numbers(members))
}

/// The positions of the bits that are set in a hexadecimal number, which may lack `0x`.
pub fn bits(text: &str) -> Parsed<Numbers> {
    let digits = text.strip_prefix("0x").or_else(|| text.strip_prefix("0X")).unwrap_or(text);
    let digits: Option<Vec<_>> = digits.chars().rev().map(|digit| digit.to_digit(16)).collect();
    let digits = digits
        .filter(|digits| (1..=LARGEST_MEMBER / 4).contains(&digits.len()))
        .ok_or("expected a hexadecimal mask, such as 0x3")?;
    Ok(Numbers((0..4 * digits.len()).filter(|bit| digits[bit / 4] >> (bit % 4) & 1 == 1).collect()))
}

/// Like [`bits`], with at least one set.
pub fn mask(text: &str) -> Parsed<Numbers> {
    Some(bits(text)?)
        .filter(|bits| !bits.0.is_empty())
        .ok_or_else(|| "the mask selects nothing; set a bit, as in 0x3".into())
}

/// Lengths separated by commas.
pub fn lengths(text: &str) -> Parsed<Numbers> {
    let length =
        |text: &str| text.trim().parse::<u16>().ok().filter(|&len| len > 0).map(usize::from);
    text.split(',')
        .map(length)
        .collect::<Option<_>>()
        .map(Numbers)
        .ok_or_else(|| "expected lengths from 1 to 65535, such as 64 or 1024,476".into())
}

/// As [`lengths`], but 0 is allowed.
pub fn sizes(text: &str) -> Parsed<Numbers> {
    let sizes = text.split(',').map(|size| size.trim().parse::<u16>().map(usize::from));
    sizes
        .collect::<Result<_, _>>()
        .map(Numbers)
        .or(Err("expected sizes from 0 to 65535, such as 2176 or 256,0".into()))
}

pub fn peer(text: &str) -> Parsed<(usize, MacAddr)> {
    pair(text, "PORT,MAC such as 0,02:00:00:00:00:01")
}

pub fn addresses(text: &str) -> Parsed<(Ipv4Addr, Ipv4Addr)> {
    pair(text, "SOURCE,DESTINATION such as 198.18.0.1,198.18.0.2")
}

/// A source and a destination port; one number stands for both.
pub fn ports(text: &str) -> Parsed<(u16, u16)> {
    text.parse()
        .map(|port| (port, port))
        .or_else(|_| pair(text, "SOURCE[,DESTINATION], each from 0 to 65535"))
}

fn pair<A: FromStr, B: FromStr>(text: &str, form: impl Display) -> Parsed<(A, B)> {
    let both = text
        .split_once(',')
        .and_then(|(first, second)| first.trim().parse().ok().zip(second.trim().parse().ok()));
    both.ok_or_else(|| format!("expected {form}"))
}

/// A time such as `3s` or `1m30s`. A bare number is seconds.
pub fn duration_or_zero(text: &str) -> Parsed<Duration> {
    let time = match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(text).ok(),
    };
    time.ok_or_else(|| "expected a time, such as 0s, 500ms or 2m".into())
}

/// Like [`duration_or_zero`], but above zero.
pub fn duration(text: &str) -> Parsed<Duration> {
    let time = duration_or_zero(text).ok().filter(|time| !time.is_zero());
    time.ok_or_else(|| "expected a time above zero, such as 3s, 500ms or 2m".into())
}

/// One of DPDK's log levels, by name or number. A level for a named DPDK component gives `None`.
pub fn log_level(text: &str) -> Parsed<Option<LevelFilter>> {
    const LEVELS: [&str; 8] =
        ["emergency", "alert", "critical", "error", "warning", "notice", "info", "debug"];
    let (component, level) = text.rsplit_once([',', ':']).unwrap_or(("*", text));
    let named = || {
        (1..)
            .zip(LEVELS)
            .find(|(_, name)| !level.is_empty() && name.starts_with(level))
            .map(|(number, _)| number)
    };
    let filter = match level.parse::<u32>().ok().or_else(named) {
        Some(0..=4) => LevelFilter::Error,
        Some(5 | 6) => LevelFilter::Warn,
        Some(7) => LevelFilter::Info,
        Some(_) => LevelFilter::Debug,
        None => return Err(format!("expected 1 to 8, or one of: {}", LEVELS.join(", "))),
    };
    Ok((component == "*").then_some(filter))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_keep_their_order_and_masks_may_lack_the_prefix() {
        assert_eq!(list("3,0-1,1"), Ok(Numbers(vec![3, 0, 1])));
        assert_eq!(mask("0x12"), Ok(Numbers(vec![1, 4])));
        assert_eq!(mask("10000000000000003"), Ok(Numbers(vec![0, 1, 64])));
        for wrong in ["", "1,", "-1", "0-4000000000", "a"] {
            assert!(list(wrong).is_err(), "{wrong}");
        }
        for wrong in ["", "0x", "0", "-1", "0xg"] {
            assert!(mask(wrong).is_err(), "{wrong}");
        }
    }

    #[test]
    fn times_and_levels_are_read_as_people_write_them() {
        assert_eq!(
            ["3", "0.5", "1m30s", "20ms"].map(|text| duration(text).unwrap().as_millis()),
            [3000, 500, 90_000, 20]
        );
        assert!(["0", "-1", "nan", "inf", "3 parsecs"].iter().all(|text| duration(text).is_err()));
        assert_eq!(
            ["8", "err", "*:info"].map(|text| log_level(text).unwrap().unwrap()),
            [LevelFilter::Debug, LevelFilter::Error, LevelFilter::Info]
        );
        assert_eq!(["lib.eal,8", "pmd.*:debug"].map(log_level), [Ok(None), Ok(None)]);
        assert!(log_level("loud").is_err());
    }
}
