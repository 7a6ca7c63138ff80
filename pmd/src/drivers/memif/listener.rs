//! A server's socket, which the ports with different ids share. A client waits here until its port takes it.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use rustix::net::SocketType;

use super::Options;
use super::channel::Channel;
use super::message::{ETHERNET, Hello, Message, VERSION};
use super::ring::{LARGEST_LOG2, MOST_REGIONS, MOST_RINGS};
use super::users::Users;
use crate::base::error::OrCannot;
use crate::base::lock::lock;
use crate::driver::{Host, WeakMap};
use crate::drivers::common::peer::Disconnect;
use crate::drivers::common::rate_limited_log::RateLimitedLog;
use crate::drivers::common::unix::{Access, Address, Closer, Listener};
use crate::{Error, Result};

/// At this limit, the oldest client that has sent nothing is closed.
const MOST_PENDING: usize = 64;

pub(super) const HELLO: Message = Message::Hello(Hello {
    versions: [VERSION; 2],
    last_region: MOST_REGIONS - 1,
    last_rings: [MOST_RINGS - 1; 2],
    largest_log2: LARGEST_LOG2,
    takes_batches: true,
});

struct SharedListener {
    listener: Listener,
    /// The clients that have not sent `Init` yet.
    pending: Vec<Channel>,
    ports: HashMap<u32, Port>,
    log: RateLimitedLog,
    closer: Closer,
}

struct Port {
    users: Users,
    secret: Vec<u8>,
    waiting: Option<Channel>,
}

/// One port's registration with a shared listener.
pub(super) struct Registration {
    listener: Arc<Mutex<SharedListener>>,
    id: u32,
}

impl Registration {
    pub(super) fn new(options: &Options, host: &mut Host) -> Result<Self> {
        let (address, id) = (&options.address, options.id);
        let listener = host.shared::<WeakMap<_, _>>().get(address.clone(), SharedListener::open)?;
        if lock(&listener).ports.contains_key(&id) {
            let taken = Error::config(format!("another port has id {id} on {address}"));
            return Err(taken.with_remedy("give each its own `id`"));
        }
        if let (Address::File(path), [user, group]) = (address, options.owner)
            && user.or(group).is_some()
        {
            std::os::unix::fs::lchown(path, user, group)
                .or_cannot(format!("change the owner of {address}"))?;
        }
        let (users, secret) = (options.users.clone(), options.secret.clone());
        lock(&listener).ports.insert(id, Port { users, secret, waiting: None });
        Ok(Self { listener, id })
    }

    /// Accepts clients and reads their `Init`, for every id.
    pub(super) fn poll(&self) {
        lock(&self.listener).poll();
    }

    /// A client that has asked for this id, and knows the secret.
    pub(super) fn next_client(&self) -> Option<Channel> {
        lock(&self.listener).ports.get_mut(&self.id)?.waiting.take()
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        lock(&self.listener).ports.remove(&self.id);
    }
}

impl SharedListener {
    fn open(address: &Address) -> Result<Arc<Mutex<Self>>> {
        Ok(Arc::new(Mutex::new(Self {
            listener: Listener::bind(address, SocketType::SEQPACKET, Access::default())?,
            pending: Vec::new(),
            ports: HashMap::new(),
            closer: Closer::default(),
            log: RateLimitedLog::new(format!("memif on {address}")),
        })))
    }

    fn poll(&mut self) {
        let known = self.pending.len();
        let accept = || if self.closer.is_full() { None } else { self.listener.accept() };
        for stream in std::iter::from_fn(accept).take(MOST_PENDING / 2) {
            let mut client = Channel::new(stream);
            // A user that no port admits is closed at once, so that it cannot evict a pending client.
            let verdicts = self.ports.values().map(|port| port.users.check(&client, "server"));
            if let Some(Err(cause)) = verdicts.reduce(Result::or) {
                client.end(&cause);
                client.close_unread(&self.closer);
                self.log.warn("no link", &cause);
                continue;
            }
            client.send(&HELLO);
            self.pending.push(client);
        }
        let newest = self.pending.len().checked_sub(1).filter(|&newest| newest >= known);
        let surplus = self.pending.len().saturating_sub(MOST_PENDING);
        for (nth, mut client) in std::mem::take(&mut self.pending).into_iter().enumerate() {
            let received =
                if Some(nth) == newest { client.await_reply() } else { client.receive_in_time() };
            let cause = match received {
                Ok(None) if nth < surplus => "too many callers are silent".into(),
                Ok(None) => {
                    self.pending.push(client);
                    continue;
                }
                Ok(Some((message, _))) => match self.port_for(&client, &message) {
                    Ok(port) => {
                        port.waiting = Some(client);
                        continue;
                    }
                    Err(cause) => cause,
                },
                Err(cause) => cause,
            };
            client.end(&cause);
            self.log.warn("no link", &cause);
        }
    }

    fn port_for(&mut self, client: &Channel, message: &Message) -> Result<&mut Port, Disconnect> {
        let &Message::Init { version, id, mode, ref secret } = message else {
            return Err(Disconnect::unexpected());
        };
        if version != VERSION {
            return Err("only version 2.0 of memif is spoken".into());
        }
        let port = self
            .ports
            .get_mut(&id)
            .ok_or_else(|| Disconnect::Refused(format!("no port has id {id}")))?;
        port.users.check(client, "server")?;
        if mode != ETHERNET {
            Err("only Ethernet mode is supported".into())
        } else if port.secret.is_empty() || is_same(&port.secret, secret) {
            Ok(port)
        } else {
            Err(if secret.is_empty() { "a secret is required" } else { "the secret is wrong" }
                .into())
        }
    }
}

/// Compares in constant time.
fn is_same(one: &[u8], other: &[u8]) -> bool {
    one.iter().zip(other).fold(one.len() ^ other.len(), |any, (a, b)| any | usize::from(a ^ b)) == 0
}
