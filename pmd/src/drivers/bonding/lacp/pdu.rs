//! LACPDUs and marker PDUs on the wire (5.4.2 and 5.5.3).

use zerocopy::{FromBytes, Immutable, IntoBytes, Unaligned};

use crate::header::{Be16, MacAddr};

pub(crate) const SLOW_PROTOCOLS_GROUP: MacAddr = MacAddr([0x01, 0x80, 0xc2, 0, 0, 2]);
const SLOW_PROTOCOLS: [u8; 2] = [0x88, 0x09];
const LACP: u8 = 1;
const MARKER: u8 = 2;
const VERSION: u8 = 1;
/// Both kinds are padded to this.
const FRAME_LEN: usize = 124;

/// The type and the length of each part.
const ACTOR: [u8; 2] = [1, 20];
const PARTNER: [u8; 2] = [2, 20];
const COLLECTOR: [u8; 2] = [3, 16];
const MARKER_REQUEST: [u8; 2] = [1, 16];
const MARKER_RESPONSE: [u8; 2] = [2, 16];

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub(crate) struct State: u8 {
        const ACTIVE = 1;
        const SHORT_TIMEOUT = 1 << 1;
        const AGGREGATION = 1 << 2;
        const SYNCHRONIZATION = 1 << 3;
        const COLLECTING = 1 << 4;
        const DISTRIBUTING = 1 << 5;
        const DEFAULTED = 1 << 6;
        const EXPIRED = 1 << 7;
    }
}

/// Who one end of a link is.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, Unaligned,
)]
#[repr(C)]
pub(crate) struct Identity {
    pub(super) system_priority: Be16,
    pub(crate) system: MacAddr,
    pub(super) key: Be16,
    pub(super) port_priority: Be16,
    pub(super) port: Be16,
}

/// What an LACPDU says of one end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct End {
    pub(super) identity: Identity,
    pub(super) state: State,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Message {
    Lacp {
        actor: End,
        partner: End,
    },
    /// The requester's port, system and transaction, which the response repeats.
    Marker([u8; 12]),
    /// A marker response, or a PDU that is cut short.
    Other,
}

impl Message {
    /// The frames of other slow protocols, such as OAM, are the application's.
    #[inline(always)]
    pub(super) fn is_in(frame: &[u8]) -> bool {
        frame.first_chunk::<15>().is_some_and(|start| {
            start[12..14] == SLOW_PROTOCOLS
                && start[..6] == SLOW_PROTOCOLS_GROUP.0
                && matches!(start[14], LACP | MARKER)
        })
    }

    pub(crate) fn is_from(&self, system: MacAddr) -> bool {
        matches!(self, Self::Lacp { actor, .. } if actor.identity.system == system)
    }

    /// A later version may change the types and add parts, so only the lengths are checked (5.4.12).
    pub(super) fn parse(frame: &[u8]) -> Self {
        let end = |offset: usize| {
            let part =
                frame.get(offset..)?.first_chunk::<20>().filter(|part| part[1] == ACTOR[1])?;
            let (identity, rest) = Identity::read_from_prefix(&part[2..]).ok()?;
            Some(End { identity, state: State::from_bits_retain(rest[0]) })
        };
        let message = match frame.get(14..) {
            Some([LACP, ..]) => {
                end(16).zip(end(36)).map(|(actor, partner)| Self::Lacp { actor, partner })
            }
            Some([MARKER, _, kind, len, rest @ ..]) if [*kind, *len] == MARKER_REQUEST => {
                rest.first_chunk().copied().map(Self::Marker)
            }
            _ => None,
        };
        message.unwrap_or(Self::Other)
    }
}

fn frame(source: MacAddr, subtype: u8, parts: &[&[u8]]) -> Vec<u8> {
    let header: [&[u8]; 4] =
        [&SLOW_PROTOCOLS_GROUP.0, &source.0, &SLOW_PROTOCOLS, &[subtype, VERSION]];
    let mut frame = [&header, parts].concat().concat();
    frame.resize(FRAME_LEN, 0);
    frame
}

pub(super) fn lacpdu(source: MacAddr, actor: &End, partner: &End) -> Vec<u8> {
    let part = |kind: [u8; 2], end: &End| {
        [&kind, end.identity.as_bytes(), &[end.state.bits(), 0, 0, 0]].concat()
    };
    frame(source, LACP, &[&part(ACTOR, actor), &part(PARTNER, partner), &COLLECTOR])
}

pub(super) fn marker_response(source: MacAddr, request: &[u8; 12]) -> Vec<u8> {
    frame(source, MARKER, &[&MARKER_RESPONSE, request])
}
