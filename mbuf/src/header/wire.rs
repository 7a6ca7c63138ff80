//! The headers, field by field.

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
            /// The field that holds `value`.
            #[inline]
            pub const fn new(value: $int) -> Self {
                Self(value.to_be_bytes())
            }

            /// Its value.
            #[inline]
            pub const fn get(self) -> $int {
                <$int>::from_be_bytes(self.0)
            }

            /// Changes its value.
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
    ($($(#[$doc:meta])* $name:ident { $($field:ident: $type:ty = $about:literal,)* })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[derive(FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
        #[repr(C)]
        pub struct $name {
            $(#[doc = $about] pub $field: $type,)*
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
        destination: MacAddr = "The receiver.",
        source: MacAddr = "The sender.",
        ether_type: Be16 = "What follows: one of [`ether_type`].",
    }

    /// What follows a VLAN ether type: the tag, and the type of what it encloses.
    Vlan {
        tci: Be16 = "The priority in the top three bits, and the id in the low twelve.",
        ether_type: Be16 = "What follows: one of [`ether_type`].",
    }

    /// ARP for IPv4 over Ethernet, RFC 826.
    Arp {
        hardware_type: Be16 = "1 for Ethernet.",
        protocol_type: Be16 = "The ether type of IPv4.",
        hardware_len: u8 = "6.",
        protocol_len: u8 = "4.",
        operation: Be16 = "[`REQUEST`](Self::REQUEST) or [`REPLY`](Self::REPLY).",
        sender_mac: MacAddr = "The sender's Ethernet address.",
        sender_ip: [u8; 4] = "Its IP address.",
        target_mac: MacAddr = "In a reply, the asker's Ethernet address.",
        target_ip: [u8; 4] = "The address that is asked for or, in a reply, the asker's.",
    }

    /// IPv4, RFC 791.
    Ipv4 {
        version_ihl: u8 = "4, and the header's length in words.",
        tos: u8 = "DSCP and ECN.",
        total_len: Be16 = "The length with this header.",
        id: Be16 = "What fragments, or an echo and its reply, have in common.",
        flags_offset: Be16 = "The fragment's flags, and its place in units of 8 bytes.",
        ttl: u8 = "The hops that are left.",
        protocol: u8 = "What follows: one of [`protocol`].",
        checksum: Be16 = "The Internet checksum.",
        source: [u8; 4] = "The sender.",
        destination: [u8; 4] = "The receiver.",
    }

    /// IPv6, RFC 8200.
    Ipv6 {
        version_class_label: Be32 = "6, the traffic class and the flow label.",
        payload_len: Be16 = "The length after this header.",
        next_header: u8 = "What follows: one of [`protocol`].",
        hop_limit: u8 = "The hops that are left.",
        source: [u8; 16] = "The sender.",
        destination: [u8; 16] = "The receiver.",
    }

    /// TCP, RFC 9293.
    Tcp {
        source_port: Be16 = "The sender's port.",
        destination_port: Be16 = "The receiver's port.",
        sequence: Be32 = "The sequence number.",
        acknowledgment: Be32 = "The next sequence number that is expected.",
        data_offset: u8 = "The header's length in words, in the top four bits.",
        flags: u8 = "[`SYN`](Self::SYN) and the like.",
        window: Be16 = "The receive window, before scaling.",
        checksum: Be16 = "The Internet checksum.",
        urgent: Be16 = "The urgent pointer.",
    }

    /// UDP, RFC 768.
    Udp {
        source_port: Be16 = "The sender's port.",
        destination_port: Be16 = "The receiver's port.",
        len: Be16 = "The length with this header.",
        checksum: Be16 = "The Internet checksum.",
    }

    /// SCTP's common header, RFC 9260.
    Sctp {
        source_port: Be16 = "The sender's port.",
        destination_port: Be16 = "The receiver's port.",
        tag: Be32 = "The verification tag.",
        checksum: [u8; 4] = "The CRC-32C, low byte first.",
    }

    /// The part of ESP that is not encrypted, RFC 4303.
    Esp {
        spi: Be32 = "The security parameters index.",
        sequence: Be32 = "The sequence number.",
    }

    /// ICMP for IPv4 or IPv6, with the fields that an echo has.
    Icmp {
        kind: u8 = "The type of message.",
        code: u8 = "Its subtype.",
        checksum: Be16 = "The Internet checksum.",
        id: Be16 = "What fragments, or an echo and its reply, have in common.",
        sequence: Be16 = "The sequence number.",
    }
}

impl Ethernet {
    /// Changes the sender and the receiver.
    #[inline]
    pub const fn set_addresses(&mut self, source: MacAddr, destination: MacAddr) {
        (self.source, self.destination) = (source, destination);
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
    /// Who has the target?
    pub const REQUEST: u16 = 1;
    /// The sender has it.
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

    /// Whether the flag "don't fragment" is clear.
    #[inline]
    pub const fn may_be_fragmented(&self) -> bool {
        self.flags_offset.get() & 0x4000 == 0
    }
}

impl Udp {
    /// No datagram is so short. In a packet that has yet to be segmented, this length says that what it carries is to be cut.
    pub(super) const UNCUT_TUNNEL: u16 = 1;
}

impl Tcp {
    /// No more data follows.
    pub const FIN: u8 = 0x01;
    /// A connection opens.
    pub const SYN: u8 = 0x02;
    /// It is reset.
    pub const RST: u8 = 0x04;
    /// Deliver without waiting for more.
    pub const PSH: u8 = 0x08;
    /// The acknowledgment number counts.
    pub const ACK: u8 = 0x10;
    /// The congestion window was reduced.
    pub const CWR: u8 = 0x80;

    /// The length with options.
    #[inline]
    pub const fn header_len(&self) -> usize {
        (self.data_offset >> 4) as usize * 4
    }
}

impl Icmp {
    /// The answer to a ping, over IPv4.
    pub const ECHO_REPLY: u8 = 0;
    /// A ping, over IPv4.
    pub const ECHO_REQUEST: u8 = 8;
}

/// Values of [`Ethernet::ether_type`].
pub mod ether_type {
    /// IPv4.
    pub const IPV4: u16 = 0x0800;
    /// ARP.
    pub const ARP: u16 = 0x0806;
    /// A VLAN tag, IEEE 802.1Q.
    pub const VLAN: u16 = 0x8100;
    /// IPv6.
    pub const IPV6: u16 = 0x86dd;
    /// An outer VLAN tag, IEEE 802.1ad.
    pub const QINQ: u16 = 0x88a8;
    /// An outer VLAN tag, as switches wrote it before that standard.
    pub const LEGACY_QINQ: u16 = 0x9100;
    /// An Ethernet frame, in a tunnel.
    pub const BRIDGED: u16 = 0x6558;
    /// MPLS labels.
    pub const MPLS: u16 = 0x8847;
    /// MPLS labels that were assigned upstream, for multicast.
    pub const MPLS_MULTICAST: u16 = 0x8848;
    /// A session of PPP over Ethernet.
    pub const PPPOE_SESSION: u16 = 0x8864;

    /// Whether a [`Vlan`](super::Vlan) follows.
    #[inline]
    pub const fn is_vlan(ether_type: u16) -> bool {
        matches!(ether_type, VLAN | QINQ | LEGACY_QINQ)
    }
}

/// Values of [`Ipv4::protocol`] and [`Ipv6::next_header`].
pub mod protocol {
    /// IPv6's options for every hop.
    pub const HOP_BY_HOP: u8 = 0;
    /// ICMP for IPv4.
    pub const ICMP: u8 = 1;
    /// IPv4 in IP.
    pub const IPV4: u8 = 4;
    /// TCP.
    pub const TCP: u8 = 6;
    /// UDP.
    pub const UDP: u8 = 17;
    /// IPv6 in IP.
    pub const IPV6: u8 = 41;
    /// IPv6's routing header.
    pub const ROUTING: u8 = 43;
    /// IPv6's fragment header.
    pub const FRAGMENT: u8 = 44;
    /// GRE.
    pub const GRE: u8 = 47;
    /// The encapsulating security payload of IP security.
    pub const ESP: u8 = 50;
    /// The authentication header of IP security.
    pub const AUTHENTICATION: u8 = 51;
    /// ICMP for IPv6.
    pub const ICMPV6: u8 = 58;
    /// IPv6's options for the destination.
    pub const DESTINATION_OPTIONS: u8 = 60;
    /// SCTP.
    pub const SCTP: u8 = 132;
}
