//! Connecting to a peer, as the socket's server or as its client. Front end and back end may each be either.

use rustix::net::SocketType;

use super::Channel;
use crate::Result;
use crate::drivers::common::peer::{Disconnect, Link, Transport};
use crate::drivers::common::rate_limited_log::RateLimitedLog;
use crate::drivers::common::unix::{Access, Address, Listener};

pub(crate) enum Connector {
    Server(Listener),
    Client(Address),
}

impl Connector {
    pub(crate) fn open(address: Address, is_server: bool, access: Access) -> Result<Self> {
        if is_server {
            Listener::bind(&address, SocketType::STREAM, access).map(Self::Server)
        } else {
            Ok(Self::Client(address))
        }
    }

    pub(crate) fn connect(&self, log: &mut RateLimitedLog) -> Option<Channel> {
        let warn = |error| {
            let why = format!("{error}; one end must be the socket's server");
            log.warn("waiting for the server", &why);
        };
        match self {
            Self::Server(listener) => listener.accept().map(Channel::accepted),
            Self::Client(address) => {
                address.connect(SocketType::STREAM).map(Channel::new).map_err(warn).ok()
            }
        }
    }

    /// Closes a second client's connection, which would otherwise wait in the backlog with no error.
    pub(crate) fn refuse_others(&self, log: &mut RateLimitedLog) {
        if matches!(self, Self::Server(listener) if listener.accept().is_some()) {
            log.warn("no second link", &"the socket has a peer already; give each peer its own");
        }
    }

    /// Reports a disconnect, and delays the next attempt if we refused the peer.
    pub(crate) fn report(link: &mut Link<impl Transport>, cause: &Disconnect) {
        link.report(cause);
        if cause.is_refusal() {
            link.retry_later();
        }
    }
}
