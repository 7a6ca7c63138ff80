//! The headers, field by field.
#![expect(missing_docs, reason = "fields and numbers carry the names that their RFCs give them")]

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::MacAddr;

/// A fixed-size header that can be seen in place.
pub trait Header: Sized {
    /// Its length on the wire, without options.
    const LEN: usize = size_of::<Self>();

    /// The header at `offset` in `bytes`, if they are long enough.
    fn at(bytes: &[u8], offset: usize) -> Option<&Self>;

    /// The header at `offset` in `bytes`, to change.
    fn at_mut(bytes: &mut [u8], offset: usize) -> Option<&mut Self>;

    /// The header as it is on the wire.
    fn bytes(&self) -> &[u8];
}

macro_rules! big_endian {
    ($($(#[$doc:meta])* $name:ident($int:ty);)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Default, PartialEq, Eq)]
        #[derive(FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
        #[repr(transparent)]
        pub struct $name([u8; size_of::<$int>()]);

        impl $name {
            #[inline]
            pub const fn new(value: $int) -> Self {
                Self(value.to_be_bytes())
            }

            #[inline]
            pub const fn get(self) -> $int {
                <$int>::from_be_bytes(self.0)
            }

            #[inline]
            pub const fn set(&mut self, value: $int) {
                *self = Self::new(value);
            }
        }

        impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                self.get().fmt(f)
            }
        }
    )*};
}

big_endian! {
    /// A 16-bit field in network byte order.
    Be16(u16);
    /// A 32-bit field in network byte order.
    Be32(u32);
}

macro_rules! headers {
    ($($(#[$doc:meta])* $name:ident { $($field:ident: $type:ty,)* })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[derive(FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
        #[repr(C)]
        pub struct $name {
            $(pub $field: $type,)*
        }

        impl Header for $name {
            #[inline]
            fn at(bytes: &[u8], offset: usize) -> Option<&Self> {
                Self::ref_from_bytes(bytes.get(offset..offset.wrapping_add(Self::LEN))?).ok()
            }

            #[inline]
            fn at_mut(bytes: &mut [u8], offset: usize) -> Option<&mut Self> {
                Self::mut_from_bytes(bytes.get_mut(offset..offset.wrapping_add(Self::LEN))?).ok()
            }

            #[inline]
            fn bytes(&self) -> &[u8] {
                self.as_bytes()
            }
        }
    )*};
}

headers! {
    /// Ethernet II.
    Ethernet {
        destination: MacAddr,
        source: MacAddr,
        ether_type: Be16,
    }

    /// What follows a VLAN ether type: the tag, and the type of what it encloses.
    Vlan {
        tci: Be16,
        ether_type: Be16,
    }

    /// ARP for IPv4 over Ethernet, RFC 826.
    Arp {
        hardware_type: Be16,
        protocol_type: Be16,
        hardware_len: u8,
        protocol_len: u8,
        operation: Be16,
        sender_mac: MacAddr,
        sender_ip: [u8; 4],
        target_mac: MacAddr,
        target_ip: [u8; 4],
    }

    /// IPv4, RFC 791.
    Ipv4 {
        version_ihl: u8,
        tos: u8,
        total_len: Be16,
        id: Be16,
        flags_offset: Be16,
        ttl: u8,
        protocol: u8,
        checksum: Be16,
        source: [u8; 4],
        destination: [u8; 4],
    }

    /// IPv6, RFC 8200.
    Ipv6 {
        version_class_label: Be32,
        payload_len: Be16,
        next_header: u8,
        hop_limit: u8,
        source: [u8; 16],
        destination: [u8; 16],
    }

    /// TCP, RFC 9293.
    Tcp {
        source_port: Be16,
        destination_port: Be16,
        sequence: Be32,
        acknowledgment: Be32,
        data_offset: u8,
        flags: u8,
        window: Be16,
        checksum: Be16,
        urgent: Be16,
    }

    /// UDP, RFC 768.
    Udp {
        source_port: Be16,
        destination_port: Be16,
        len: Be16,
        checksum: Be16,
    }

    /// ICMP for IPv4 or IPv6, with the fields that an echo has.
    Icmp {
        kind: u8,
        code: u8,
        checksum: Be16,
        id: Be16,
        sequence: Be16,
    }
}

impl Vlan {
    /// The VLAN id, without the priority bits.
    #[inline]
    pub const fn id(&self) -> u16 {
        self.tci.get() & 0x0fff
    }
}

impl Arp {
    pub const REQUEST: u16 = 1;
    pub const REPLY: u16 = 2;

    /// Whether the address fields are what this struct takes them for.
    pub fn is_ipv4_over_ethernet(&self) -> bool {
        (self.hardware_type.get(), self.protocol_type.get(), self.hardware_len, self.protocol_len)
            == (1, ether_type::IPV4, 6, 4)
    }
}

impl Ipv4 {
    /// The length with options.
    #[inline]
    pub const fn header_len(&self) -> usize {
        (self.version_ihl & 0x0f) as usize * 4
    }
}

impl Tcp {
    pub const FIN: u8 = 0x01;
    pub const PSH: u8 = 0x08;
    pub const CWR: u8 = 0x80;

    /// The length with options.
    #[inline]
    pub const fn header_len(&self) -> usize {
        (self.data_offset >> 4) as usize * 4
    }
}

impl Icmp {
    pub const ECHO_REPLY: u8 = 0;
    pub const ECHO_REQUEST: u8 = 8;
}

/// Values of [`Ethernet::ether_type`].
pub mod ether_type {
    pub const IPV4: u16 = 0x0800;
    pub const ARP: u16 = 0x0806;
    pub const VLAN: u16 = 0x8100;
    pub const IPV6: u16 = 0x86dd;
    pub const QINQ: u16 = 0x88a8;

    /// Whether a [`Vlan`](super::Vlan) follows.
    #[inline]
    pub const fn is_vlan(ether_type: u16) -> bool {
        matches!(ether_type, VLAN | QINQ)
    }
}

/// Values of [`Ipv4::protocol`] and [`Ipv6::next_header`].
pub mod protocol {
    pub const HOP_BY_HOP: u8 = 0;
    pub const ICMP: u8 = 1;
    pub const TCP: u8 = 6;
    pub const UDP: u8 = 17;
    pub const ROUTING: u8 = 43;
    pub const FRAGMENT: u8 = 44;
    pub const AUTHENTICATION: u8 = 51;
    pub const ICMPV6: u8 = 58;
    pub const DESTINATION_OPTIONS: u8 = 60;
    pub const SCTP: u8 = 132;
}
