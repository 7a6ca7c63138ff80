//! What a pattern is made of.

use std::marker::PhantomData;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::ops::RangeInclusive;

use pollmode_mbuf::header::MacAddr;

use super::Layer;
use super::deep::at as extra;
use super::key::{self, at};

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
    u32: u128::from, |bits| bits as u32;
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
    /// The bits that follow it in its last byte or bytes.
    pub(super) shift: u32,
    /// Where its first bit is in its header.
    header_bit: usize,
}

impl FieldInfo {
    pub(super) fn is_ipv4_address(self) -> bool {
        self.bits == 32 && matches!(self.layer, Layer::Ipv4 | Layer::Arp)
    }

    /// Whether it is beyond a [key](super::key).
    pub(super) fn is_extra(self) -> bool {
        self.offset >= key::LEN
    }

    pub(super) fn write_to_header(self, header: &mut [u8], value: u128) {
        for (nth, place) in (0..self.bits).rev().zip(self.header_bit..) {
            let (byte, bit) = (&mut header[place / 8], 0x80 >> (place % 8));
            *byte = if value >> nth & 1 == 1 { *byte | bit } else { *byte & !bit };
        }
    }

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
    ($($(#[$doc:meta])* $constant:ident: $type:ty = $layer:ident $name:literal, $offset:expr, $bits:literal $(<< $shift:literal)?, $header_bit:literal;)*) => {
        $(impl Field<$type> {
            $(#[$doc])*
            pub const $constant: Self =
                Self(FieldInfo { layer: Layer::$layer, name: $name, offset: $offset, bits: $bits, shift: 0 $(+ $shift)?, header_bit: $header_bit }, PhantomData);
        })*

        pub(super) const FIELDS: &[FieldInfo] = &[$(Field::$constant.0),*];
    };
}

fields! {
    /// The Ethernet source.
    ETH_SRC: MacAddr = Eth "src", at::ETH_SRC, 48, 48;
    /// The Ethernet destination.
    ETH_DST: MacAddr = Eth "dst", at::ETH_DST, 48, 0;
    /// The type that follows the addresses. In a tagged frame, that is the tag's.
    ETH_TYPE: u16 = Eth "type", at::ETH_TYPE, 16, 96;
    /// The outermost tag's id.
    VLAN_VID: u16 = Vlan "vid", at::TAG, 12, 4;
    /// Its priority and id.
    VLAN_TCI: u16 = Vlan "tci", at::TAG, 16, 0;
    /// The type that follows it.
    VLAN_INNER_TYPE: u16 = Vlan "inner_type", at::TAG_TYPE, 16, 16;
    /// The second tag's id.
    INNER_VLAN_VID: u16 = InnerVlan "vid", at::INNER_TAG, 12, 4;
    /// Its priority and id.
    INNER_VLAN_TCI: u16 = InnerVlan "tci", at::INNER_TAG, 16, 0;
    /// The type that follows it.
    INNER_VLAN_INNER_TYPE: u16 = InnerVlan "inner_type", at::INNER_TAG_TYPE, 16, 16;
    /// The IPv4 source.
    IPV4_SRC: Ipv4Addr = Ipv4 "src", at::ADDRESSES, 32, 96;
    /// The IPv4 destination.
    IPV4_DST: Ipv4Addr = Ipv4 "dst", at::IPV4_DST, 32, 128;
    /// What IPv4 carries.
    IPV4_PROTO: u8 = Ipv4 "proto", at::PROTOCOL, 8, 72;
    /// The type of service: the DSCP and ECN.
    IPV4_TOS: u8 = Ipv4 "tos", at::TOS, 8, 8;
    /// The time to live.
    IPV4_TTL: u8 = Ipv4 "ttl", at::TTL, 8, 64;
    /// The IPv6 source.
    IPV6_SRC: Ipv6Addr = Ipv6 "src", at::ADDRESSES, 128, 64;
    /// The IPv6 destination.
    IPV6_DST: Ipv6Addr = Ipv6 "dst", at::IPV6_DST, 128, 192;
    /// What IPv6 carries, after any extension headers.
    IPV6_PROTO: u8 = Ipv6 "proto", at::PROTOCOL, 8, 48;
    /// The UDP source port.
    UDP_SRC: u16 = Udp "src", at::PORTS, 16, 0;
    /// The UDP destination port.
    UDP_DST: u16 = Udp "dst", at::DST_PORT, 16, 16;
    /// The TCP source port.
    TCP_SRC: u16 = Tcp "src", at::PORTS, 16, 0;
    /// The TCP destination port.
    TCP_DST: u16 = Tcp "dst", at::DST_PORT, 16, 16;
    /// The outermost tag's priority.
    VLAN_PCP: u8 = Vlan "pcp", at::TAG, 3 << 5, 0;
    /// Whether it may be dropped first.
    VLAN_DEI: u8 = Vlan "dei", at::TAG, 1 << 4, 3;
    /// The second tag's priority.
    INNER_VLAN_PCP: u8 = InnerVlan "pcp", at::INNER_TAG, 3 << 5, 0;
    /// Whether it may be dropped first.
    INNER_VLAN_DEI: u8 = InnerVlan "dei", at::INNER_TAG, 1 << 4, 3;
    /// IPv6's traffic class: the DSCP and ECN.
    IPV6_TC: u8 = Ipv6 "tc", extra::CLASS_AND_LABEL, 8 << 4, 4;
    /// Its flow label.
    IPV6_FLOW: u32 = Ipv6 "flow", extra::CLASS_AND_LABEL + 1, 20, 12;
    /// Its hop limit.
    IPV6_HOP: u8 = Ipv6 "hop", extra::HOP_LIMIT, 8, 56;
    /// TCP's flags.
    TCP_FLAGS: u8 = Tcp "flags", extra::TRANSPORT + 13, 8, 104;
    /// The SCTP source port.
    SCTP_SRC: u16 = Sctp "src", extra::TRANSPORT, 16, 0;
    /// The SCTP destination port.
    SCTP_DST: u16 = Sctp "dst", extra::TRANSPORT + 2, 16, 16;
    /// Its verification tag.
    SCTP_TAG: u32 = Sctp "tag", extra::TRANSPORT + 4, 32, 32;
    /// ESP's security parameters index.
    ESP_SPI: u32 = Esp "spi", extra::TRANSPORT, 32, 0;
    /// ICMP's type.
    ICMP_TYPE: u8 = Icmp "type", extra::TRANSPORT, 8, 0;
    /// Its code.
    ICMP_CODE: u8 = Icmp "code", extra::TRANSPORT + 1, 8, 8;
    /// The identifier of an echo.
    ICMP_IDENT: u16 = Icmp "ident", extra::TRANSPORT + 4, 16, 32;
    /// Its sequence number.
    ICMP_SEQ: u16 = Icmp "seq", extra::TRANSPORT + 6, 16, 48;
    /// The type of ICMP over IPv6.
    ICMP6_TYPE: u8 = Icmp6 "type", extra::TRANSPORT, 8, 0;
    /// Its code.
    ICMP6_CODE: u8 = Icmp6 "code", extra::TRANSPORT + 1, 8, 8;
    /// ARP's operation.
    ARP_OPCODE: u16 = Arp "opcode", extra::ARP, 16, 48;
    /// The sender's Ethernet address.
    ARP_SHA: MacAddr = Arp "sha", extra::ARP + 2, 48, 64;
    /// Its IP address.
    ARP_SPA: Ipv4Addr = Arp "spa", extra::ARP + 8, 32, 112;
    /// The target's Ethernet address.
    ARP_THA: MacAddr = Arp "tha", extra::ARP + 12, 48, 144;
    /// Its IP address.
    ARP_TPA: Ipv4Addr = Arp "tpa", extra::ARP + 18, 32, 192;
    /// The ether type of what GRE carries.
    GRE_PROTOCOL: u16 = Gre "protocol", extra::TUNNEL_PROTOCOL, 16, 16;
    /// Its key.
    GRE_KEY: u32 = GreKey "value", extra::TUNNEL_ID, 32, 0;
    /// NVGRE's network: the first 24 bits of that key.
    NVGRE_TNI: u32 = Nvgre "tni", extra::TUNNEL_ID, 24, 32;
    /// VXLAN's network.
    VXLAN_VNI: u32 = Vxlan "vni", extra::TUNNEL_ID + 1, 24, 32;
    /// That of VXLAN-GPE.
    VXLAN_GPE_VNI: u32 = VxlanGpe "vni", extra::TUNNEL_ID + 1, 24, 32;
    /// Its next protocol.
    VXLAN_GPE_PROTOCOL: u8 = VxlanGpe "protocol", extra::TUNNEL_PROTOCOL + 1, 8, 24;
    /// Geneve's network.
    GENEVE_VNI: u32 = Geneve "vni", extra::TUNNEL_ID + 1, 24, 32;
    /// The ether type of what it carries.
    GENEVE_PROTOCOL: u16 = Geneve "protocol", extra::TUNNEL_PROTOCOL, 16, 16;
    /// GTP's tunnel endpoint.
    GTPU_TEID: u32 = Gtpu "teid", extra::TUNNEL_ID, 32, 32;
    /// The type of its message.
    GTPU_MSG_TYPE: u8 = Gtpu "msg_type", extra::TUNNEL_PROTOCOL + 1, 8, 8;
    /// The session of PPP over Ethernet.
    PPPOE_SEID: u16 = Pppoe "seid", extra::TUNNEL_ID + 2, 16, 16;
    /// PPP's protocol.
    PPPOE_PROTO_ID: u16 = Pppoe "proto_id", extra::TUNNEL_PROTOCOL, 16, 48;
    /// The top MPLS label.
    MPLS_LABEL: u32 = Mpls "label", extra::LABEL, 20 << 4, 0;
    /// Its traffic class.
    MPLS_TC: u8 = Mpls "tc", extra::LABEL + 2, 3 << 1, 20;
    /// Whether it is the last.
    MPLS_S: u8 = Mpls "s", extra::LABEL + 2, 1, 23;
    /// Its time to live.
    MPLS_TTL: u8 = Mpls "ttl", extra::LABEL + 3, 8, 24;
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
    pub(super) is_inner: bool,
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
        Condition {
            layer: info.layer,
            is_inner: false,
            test: Some(Box::new(Self { info, values, mask })),
        }
    }
}

impl Condition {
    /// The same of the packet that the outermost tunnel carries, of whatever kind that is.
    #[must_use]
    pub fn inner(self) -> Self {
        Self { is_inner: true, ..self }
    }

    /// The header that it is about.
    #[doc(hidden)]
    pub fn layer(&self) -> Layer {
        self.layer
    }

    /// Whether it stands for an item of a rule's text, and not for one of its fields.
    #[doc(hidden)]
    pub fn is_item(&self) -> bool {
        self.test.is_none() && self.layer != Layer::IpInIp
    }

    /// Whether its mask, if it has one, is the first bits of its field.
    pub(super) fn is_prefix(&self) -> bool {
        self.test.as_ref().is_none_or(|test| test.mask == test.info.prefix(test.mask.count_ones()))
    }
}

impl From<Layer> for Condition {
    fn from(layer: Layer) -> Self {
        Self { layer, is_inner: false, test: None }
    }
}
