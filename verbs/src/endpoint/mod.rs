//! Connected and datagram endpoints.

pub(crate) mod adapter;
mod alarm;
pub(crate) mod channel;
pub(crate) mod datagram;
pub(crate) mod reliable;
pub(crate) mod settings;
