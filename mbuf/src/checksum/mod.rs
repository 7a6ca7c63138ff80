//! The Internet checksum (RFC 1071), for bytes and for whole packets.

mod packet;
mod sum;
mod vector;

pub use packet::{
    can_fill_transport, fill_gre, fill_ip, fill_partial, fill_sctp, fill_transport, verify,
};
pub(crate) use sum::{Change, adjust};
pub use sum::{Sum, update};
