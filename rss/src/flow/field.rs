//! What a pattern is made of.

use std::marker::PhantomData;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;

use pollmode_mbuf::header::MacAddr;

use super::key::at;

/// A header that a frame may have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Layer {
    /// Ethernet, which every frame has.
    Eth,
    /// The outermost VLAN tag. A pattern without it matches tagged frames too.
    Vlan,
    /// A second tag.
    InnerVlan,
    /// IPv4, behind any number of tags.
    Ipv4,
    /// IPv6, likewise.
    Ipv6,
    /// UDP over either IP. Fragments match, unless the pattern looks at a port: then only the first does, and
    /// only to be dropped.
    Udp,
    /// TCP, likewise.
    Tcp,
}

impl Layer {
    /// Its name in a rule's text.
    pub fn name(self) -> &'static str {
        match self {
            Self::Eth => "eth",
            Self::Vlan | Self::InnerVlan => "vlan",
            Self::Ipv4 => "ipv4",
            Self::Ipv6 => "ipv6",
            Self::Udp => "udp",
            Self::Tcp => "tcp",
        }
    }
}

/// The type of a [`Field`]'s values.
pub trait FieldValue: sealed::Bits {}

mod sealed {
    pub trait Bits: Copy {
        fn to_wide(self) -> u128;
        fn from_wide(bits: u128) -> Self;
    }
}

macro_rules! field_values {
    ($($type:ty: $to:expr, $from:expr;)*) => {$(
        impl FieldValue for $type {}

        impl sealed::Bits for $type {
            fn to_wide(self) -> u128 {
                $to(self)
            }

            fn from_wide(bits: u128) -> Self {
                $from(bits)
            }
        }
    )*};
}

field_values! {
    u8: u128::from, |bits| bits as u8;
    u16: u128::from, |bits| bits as u16;
    Ipv4Addr: |address| u32::from(address).into(), |bits| Ipv4Addr::from(bits as u32);
    Ipv6Addr: u128::from, Ipv6Addr::from;
    MacAddr: |mac: MacAddr| mac.0.iter().fold(0, |bits, &byte| bits << 8 | u128::from(byte)),
        |bits: u128| MacAddr(std::array::from_fn(|index| bits.to_be_bytes()[10 + index]));
}

/// A field, whatever its type: its name, and where a [key](super::key) has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct FieldInfo {
    pub(super) layer: Layer,
    pub(super) name: &'static str,
    pub(super) offset: usize,
    pub(super) bits: u32,
}

impl FieldInfo {
    pub(super) fn every_bit(self) -> u128 {
        u128::MAX >> (128 - self.bits)
    }

    pub(super) fn prefix(self, len: u32) -> u128 {
        self.every_bit() ^ self.every_bit().checked_shr(len).unwrap_or(0)
    }
}

/// A header field whose values are of type `T`. A condition on it implies its [`Layer`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Field<T>(pub(super) FieldInfo, PhantomData<T>);

macro_rules! fields {
    ($($(#[$doc:meta])* $constant:ident: $type:ty = $layer:ident $name:literal, $offset:ident, $bits:literal;)*) => {
        $(impl Field<$type> {
            $(#[$doc])*
            pub const $constant: Self =
                Self(FieldInfo { layer: Layer::$layer, name: $name, offset: at::$offset, bits: $bits }, PhantomData);
        })*

        pub(super) const FIELDS: &[FieldInfo] = &[$(Field::$constant.0),*];
    };
}

fields! {
    /// The Ethernet source.
    ETH_SRC: MacAddr = Eth "src", ETH_SRC, 48;
    /// The Ethernet destination.
    ETH_DST: MacAddr = Eth "dst", ETH_DST, 48;
    /// The type that follows the addresses. In a tagged frame, that is the tag's.
    ETH_TYPE: u16 = Eth "type", ETH_TYPE, 16;
    /// The outermost tag's id.
    VLAN_VID: u16 = Vlan "vid", TAG, 12;
    /// Its priority and id.
    VLAN_TCI: u16 = Vlan "tci", TAG, 16;
    /// The type that follows it.
    VLAN_INNER_TYPE: u16 = Vlan "inner_type", TAG_TYPE, 16;
    /// The second tag's id.
    INNER_VLAN_VID: u16 = InnerVlan "vid", INNER_TAG, 12;
    /// Its priority and id.
    INNER_VLAN_TCI: u16 = InnerVlan "tci", INNER_TAG, 16;
    /// The type that follows it.
    INNER_VLAN_INNER_TYPE: u16 = InnerVlan "inner_type", INNER_TAG_TYPE, 16;
    /// The IPv4 source.
    IPV4_SRC: Ipv4Addr = Ipv4 "src", ADDRESSES, 32;
    /// The IPv4 destination.
    IPV4_DST: Ipv4Addr = Ipv4 "dst", IPV4_DST, 32;
    /// What IPv4 carries.
    IPV4_PROTO: u8 = Ipv4 "proto", PROTOCOL, 8;
    /// The type of service: the DSCP and ECN.
    IPV4_TOS: u8 = Ipv4 "tos", TOS, 8;
    /// The time to live.
    IPV4_TTL: u8 = Ipv4 "ttl", TTL, 8;
    /// The IPv6 source.
    IPV6_SRC: Ipv6Addr = Ipv6 "src", ADDRESSES, 128;
    /// The IPv6 destination.
    IPV6_DST: Ipv6Addr = Ipv6 "dst", IPV6_DST, 128;
    /// What IPv6 carries, after any extension headers.
    IPV6_PROTO: u8 = Ipv6 "proto", PROTOCOL, 8;
    /// The UDP source port.
    UDP_SRC: u16 = Udp "src", PORTS, 16;
    /// The UDP destination port.
    UDP_DST: u16 = Udp "dst", DST_PORT, 16;
    /// The TCP source port.
    TCP_SRC: u16 = Tcp "src", PORTS, 16;
    /// The TCP destination port.
    TCP_DST: u16 = Tcp "dst", DST_PORT, 16;
}

impl<T: FieldValue> Field<T> {
    /// The field has this value.
    pub fn is(self, value: T) -> Condition {
        self.within(value..=value)
    }

    /// It has this value in the bits of `mask`.
    pub fn masked(self, value: T, mask: T) -> Condition {
        Test::of(self.0, value.to_wide()..=value.to_wide(), mask.to_wide())
    }

    /// It begins with the first `len` bits of this value.
    pub fn prefix(self, value: T, len: u8) -> Condition {
        Test::of(self.0, value.to_wide()..=value.to_wide(), self.0.prefix(len.into()))
    }

    /// It is one of these values.
    pub fn within(self, values: RangeInclusive<T>) -> Condition {
        Test::of(self.0, values.start().to_wide()..=values.end().to_wide(), self.0.every_bit())
    }
}

/// One thing that a frame must have: a [`Layer`], or a value in a [`Field`].
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Condition {
    layer: Layer,
    pub(super) test: Option<Box<Test>>,
}

/// The masked field is within the masked range.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Test {
    pub(super) info: FieldInfo,
    pub(super) values: RangeInclusive<u128>,
    pub(super) mask: u128,
}

impl Test {
    pub(super) fn of(info: FieldInfo, values: RangeInclusive<u128>, mask: u128) -> Condition {
        Condition { layer: info.layer, test: Some(Box::new(Self { info, values, mask })) }
    }
}

impl Condition {
    /// The header that it is about.
    #[doc(hidden)]
    pub fn layer(&self) -> Layer {
        self.layer
    }

    /// Whether its mask, if it has one, is the first bits of its field.
    pub(super) fn is_prefix(&self) -> bool {
        self.test.as_ref().is_none_or(|test| test.mask == test.info.prefix(test.mask.count_ones()))
    }
}

impl From<Layer> for Condition {
    fn from(layer: Layer) -> Self {
        Self { layer, test: None }
    }
}
