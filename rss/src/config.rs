//! RSS settings: the hashed fields, the key, and the redirection table (RETA).

use pollmode_mbuf::header::IpVersion;

/// The entries in the default indirection table.
const DEFAULT_TABLE_SIZE: usize = 128;
pub(crate) const MAX_TABLE_SIZE: usize = 512;

bitflags::bitflags! {
    /// The kinds of packet to hash.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct RssFields: u32 {
        /// The addresses of any IPv4 or IPv6 packet.
        const IP = Self::IPV4.bits() | Self::IPV6.bits();
        /// The addresses and ports of UDP, or the addresses of a fragment of it.
        const UDP = Self::IPV4_UDP.bits() | Self::IPV6_UDP.bits();
        /// Likewise for TCP.
        const TCP = Self::IPV4_TCP.bits() | Self::IPV6_TCP.bits();
        /// The addresses of IPv4 alone.
        const IPV4 = 1 << 0;
        /// UDP over IPv4 alone.
        const IPV4_UDP = 1 << 1;
        /// TCP over IPv4 alone.
        const IPV4_TCP = 1 << 2;
        /// The addresses of IPv6 alone.
        const IPV6 = 1 << 3;
        /// UDP over IPv6 alone.
        const IPV6_UDP = 1 << 4;
        /// TCP over IPv6 alone.
        const IPV6_TCP = 1 << 5;
    }
}

bitflags::bitflags! {
    /// The one end of a flow to hash, in place of both. As in DPDK, naming both of a layer is naming neither.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
    pub struct RssOnly: u8 {
        /// The source address.
        const L3_SRC = 1 << 0;
        /// The destination address.
        const L3_DST = 1 << 1;
        /// The source port.
        const L4_SRC = 1 << 2;
        /// The destination port.
        const L4_DST = 1 << 3;
    }
}

impl RssOnly {
    /// DPDK's names.
    #[doc(hidden)]
    pub const NAMES: [(&str, Self); 4] = [
        ("l3-src-only", Self::L3_SRC),
        ("l3-dst-only", Self::L3_DST),
        ("l4-src-only", Self::L4_SRC),
        ("l4-dst-only", Self::L4_DST),
    ];
}

/// Ways of hashing that only software has. The default is none of them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct RssOptions {
    /// Hash the innermost IP packet of a tunnel.
    pub inner: bool,
    /// Hash one end alone.
    pub only: RssOnly,
    /// What makes the hash, unless that is [symmetric](RssConfig::symmetric).
    pub function: RssFunction,
}

/// DPDK's hash functions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum RssFunction {
    /// Toeplitz, as every card has it.
    #[default]
    Toeplitz,
    /// The exclusive or of the input's 32-bit words.
    SimpleXor,
    /// Toeplitz, with each address replaced by the exclusive or of both, and likewise each port.
    SymmetricToeplitz,
}

impl RssFunction {
    /// DPDK's names.
    #[doc(hidden)]
    pub const NAMES: [(&str, Self); 4] = [
        ("default", Self::Toeplitz),
        ("toeplitz", Self::Toeplitz),
        ("simple_xor", Self::SimpleXor),
        ("symmetric_toeplitz", Self::SymmetricToeplitz),
    ];
}

impl RssFields {
    /// DPDK's names. It has several for what is one kind here.
    pub const NAMES: &[(&str, Self)] = &[
        ("all", Self::all()),
        ("ip", Self::IP),
        ("udp", Self::UDP),
        ("tcp", Self::TCP),
        ("ipv4", Self::IPV4),
        ("ipv4-frag", Self::IPV4),
        ("ipv4-other", Self::IPV4),
        ("ipv4-udp", Self::IPV4_UDP),
        ("ipv4-tcp", Self::IPV4_TCP),
        ("ipv6", Self::IPV6),
        ("ipv6-frag", Self::IPV6),
        ("ipv6-other", Self::IPV6),
        ("ipv6-udp", Self::IPV6_UDP),
        ("ipv6-tcp", Self::IPV6_TCP),
    ];

    /// The kinds that are over this version of IP.
    #[inline]
    #[must_use]
    #[doc(hidden)]
    pub fn over(self, version: IpVersion) -> Self {
        self & match version {
            IpVersion::V4 => Self::IPV4 | Self::IPV4_UDP | Self::IPV4_TCP,
            IpVersion::V6 => Self::IPV6 | Self::IPV6_UDP | Self::IPV6_TCP,
        }
    }
}

impl std::fmt::Display for RssFields {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let names: Vec<_> =
            self.iter_names().map(|(name, _)| name.to_lowercase().replace('_', "-")).collect();
        f.write_str(&names.join(" "))
    }
}

/// A Toeplitz key: long enough for two IPv6 addresses and two ports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RssKey(pub [u8; 40]);

impl RssKey {
    /// Reads 80 hexadecimal digits. Colons, as `ethtool -x` prints them, and spaces are skipped.
    pub fn from_hex(text: &str) -> Option<Self> {
        parse_hex(text)?.try_into().ok().map(Self)
    }
}

fn parse_hex(text: &str) -> Option<Vec<u8>> {
    let digits = text.trim_start_matches("0x").chars().filter(|c| *c != ':' && !c.is_whitespace());
    let digits: Vec<_> = digits.map(|digit| digit.to_digit(16)).collect::<Option<_>>()?;
    let (pairs, []) = digits.as_chunks() else { return None };
    Some(pairs.iter().map(|[high, low]| (high << 4 | low) as u8).collect())
}

impl Default for RssKey {
    /// The key of Microsoft's RSS specification, to which the published vectors apply.
    fn default() -> Self {
        Self([
            0x6d, 0x5a, 0x56, 0xda, 0x25, 0x5b, 0x0e, 0xc2, 0x41, 0x67, 0x25, 0x3d, 0x43, 0xa3,
            0x8f, 0xb0, 0xd0, 0xca, 0x2b, 0xcb, 0xae, 0x7b, 0x30, 0xb4, 0x77, 0xcb, 0x2d, 0xa3,
            0x80, 0x30, 0xf2, 0x0c, 0x6a, 0x42, 0xb7, 0x3b, 0xbe, 0xac, 0x01, 0xfa,
        ])
    }
}

/// How a port spreads packets over its receive queues.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RssConfig {
    /// The kinds of packet to hash. Others have no hash, and go to queue 0.
    pub fields: RssFields,
    /// The key of the hash.
    pub key: RssKey,
    /// The last 12 bytes, if the key has 52 as on Intel's 700 and 800 series.
    ///
    /// Hashing addresses and ports never reaches them, so the hash is the same on a device that takes only 40.
    pub key_tail: Option<[u8; 12]>,
    /// Give both directions of a connection the same hash.
    ///
    /// A device does that by Toeplitz with the [effective key](Self::effective_key), and software by a hash that
    /// spreads better. So if a plan has software hash for one symmetric port of an app or a forward, it does for all.
    pub symmetric: bool,
    /// The queue for each value of the hash's low bits. By default there are 128 entries, or enough for all the
    /// queues, and entry `i` holds `i` modulo the number of queues.
    pub table: Option<Vec<u16>>,
    /// With any of these, software hashes and spreads, whatever the device can do.
    pub options: RssOptions,
}

impl RssConfig {
    /// Hashes `fields` with the default key and table.
    pub fn new(fields: RssFields) -> Self {
        Self {
            fields,
            key: RssKey::default(),
            key_tail: None,
            symmetric: false,
            table: None,
            options: RssOptions::default(),
        }
    }

    /// These settings with a key of 40 or 52 bytes, written as for [`RssKey::from_hex`].
    #[doc(hidden)]
    pub fn with_hex_key(self, text: &str) -> Option<Self> {
        let bytes = parse_hex(text)?;
        let (key, tail) = bytes.split_first_chunk()?;
        let key_tail = if tail.is_empty() { None } else { Some(tail.try_into().ok()?) };
        Some(Self { key: RssKey(*key), key_tail, ..self })
    }

    /// The length of the key in bytes: 40 or 52.
    pub fn key_len(&self) -> usize {
        self.key.0.len() + self.key_tail.map_or(0, |tail| tail.len())
    }

    /// The Toeplitz key that a device hashes with.
    ///
    /// For symmetry it is the first two bytes, repeated: source and destination then meet the same
    /// key bits. Unlike sorting the addresses, that works in any device.
    pub fn effective_key(&self) -> RssKey {
        let key = self.effective_long_key();
        RssKey(std::array::from_fn(|index| key[index]))
    }

    /// The [effective key](Self::effective_key) for a device that takes 52 bytes. A shorter one is padded with zeroes.
    pub fn effective_long_key(&self) -> [u8; 52] {
        let whole = [&self.key.0[..], &self.key_tail.unwrap_or_default()].concat();
        std::array::from_fn(|index| whole[if self.symmetric { index % 2 } else { index }])
    }

    /// The indirection table for a port with `queues` receive queues.
    pub fn effective_table(&self, queues: u16) -> Result<Vec<u16>, RssError> {
        let Some(table) = &self.table else { return Ok(default_table(queues)) };
        if !table.len().is_power_of_two() || table.len() > MAX_TABLE_SIZE {
            return Err(RssError::TableSize(table.len()));
        }
        match table.iter().find(|&&queue| queue >= queues) {
            Some(&queue) => Err(RssError::NoSuchQueue { queue, queues }),
            None => Ok(table.clone()),
        }
    }
}

pub(crate) fn default_table(queues: u16) -> Vec<u16> {
    let size = DEFAULT_TABLE_SIZE.max(usize::from(queues).next_power_of_two());
    (0..queues.max(1)).cycle().take(size).collect()
}

/// Why RSS settings cannot be used.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "the messages say it")]
pub enum RssError {
    #[error("the RSS table has {0} entries; give it a power of two, up to {MAX_TABLE_SIZE}")]
    TableSize(usize),
    #[error("the RSS table names queue {queue}, but the port has {queues}; queues count from 0")]
    #[non_exhaustive]
    NoSuchQueue { queue: u16, queues: u16 },
}
