//! Ethernet addresses.

use std::fmt;
use std::str::FromStr;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// An Ethernet address.
#[derive(
    Clone,
    Copy,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Hash,
    FromBytes,
    IntoBytes,
    KnownLayout,
    Immutable,
    Unaligned,
)]
#[repr(transparent)]
pub struct MacAddr(pub [u8; 6]);

impl MacAddr {
    /// The address of every station.
    pub const BROADCAST: Self = Self([0xff; 6]);

    /// Whether this is a group address; broadcast is one.
    #[inline]
    pub const fn is_multicast(self) -> bool {
        self.0[0] & 1 == 1
    }
}

/// The text is not an Ethernet address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("expected a MAC address such as 02:00:00:00:00:01")]
pub struct ParseMacError;

impl FromStr for MacAddr {
    type Err = ParseMacError;

    /// Reads six bytes parted by `:` or `-`, or three groups of two bytes, which `.` may part too.
    fn from_str(text: &str) -> Result<Self, ParseMacError> {
        let groups = text.split([':', '-', '.']);
        let digits = match groups.clone().count() {
            6 if !text.contains('.') => 2,
            3 => 4,
            _ => return Err(ParseMacError),
        };
        let mut value = 0;
        for group in groups {
            if group.len() > digits || group.starts_with('+') {
                return Err(ParseMacError);
            }
            value = value << (4 * digits)
                | u64::from_str_radix(group, 16).map_err(|_| ParseMacError)?;
        }
        let [_, _, bytes @ ..] = value.to_be_bytes();
        Ok(Self(bytes))
    }
}

impl fmt::Display for MacAddr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:02X}", self.0[0])?;
        self.0[1..].iter().try_for_each(|byte| write!(f, ":{byte:02X}"))
    }
}

impl fmt::Debug for MacAddr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_the_usual_spellings_and_nothing_else() {
        let expected = MacAddr([0x02, 0xab, 0, 0, 0x0c, 0xff]);
        for text in ["02:ab:00:00:0c:ff", "02-AB-00-00-0C-FF", "2:ab:0:0:c:ff", "02ab.0000.0cff"] {
            assert_eq!(text.parse(), Ok(expected), "{text}");
        }
        assert_eq!(expected.to_string(), "02:AB:00:00:0C:FF");
        for text in [
            "",
            "02:ab:00:00:0c",
            "02:ab:00:00:0c:",
            "02:ab:00:00:0c:+f",
            "002:a:0:0:c:f",
            "g:0:0:0:0:0",
        ] {
            assert_eq!(text.parse::<MacAddr>(), Err(ParseMacError), "{text}");
        }
    }
}
