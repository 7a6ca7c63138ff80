//! One TCP connection, which never blocks.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use rustix::net::{AddressFamily, SocketFlags, SocketType, connect, socket_with};

use super::message::{Message, Refusal};

/// The longest that a handshake may take, and that a connected peer may be silent.
const TIMEOUT: Duration = Duration::from_secs(5);
/// A peer that reads nothing gets no more beats than this.
const LONGEST_OUTBOX: usize = 64 << 10;

pub(super) struct Conversation {
    stream: TcpStream,
    pub(super) peer: SocketAddr,
    inbox: Vec<u8>,
    outbox: Vec<u8>,
    deadline: Instant,
    /// A failed write takes the socket's error, so it is kept until all that came has been read.
    failure: Option<ErrorKind>,
}

impl Conversation {
    pub(super) fn new(stream: TcpStream, peer: SocketAddr) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        stream.set_nodelay(true)?;
        Ok(Self {
            stream,
            peer,
            inbox: Vec::new(),
            outbox: Vec::new(),
            deadline: Instant::now() + TIMEOUT,
            failure: None,
        })
    }

    /// Whether anybody answers shows later.
    pub(super) fn call(peer: SocketAddr) -> io::Result<Self> {
        let family = if peer.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let socket = socket_with(
            family,
            SocketType::STREAM,
            SocketFlags::NONBLOCK | SocketFlags::CLOEXEC,
            None,
        )?;
        match connect(&socket, &peer) {
            Ok(()) | Err(rustix::io::Errno::INPROGRESS) => Self::new(socket.into(), peer),
            Err(errno) => Err(errno.into()),
        }
    }

    pub(super) fn say(&mut self, message: &Message) {
        if self.outbox.len() < LONGEST_OUTBOX {
            self.outbox.extend(message.to_bytes());
        }
        self.flush();
    }

    fn flush(&mut self) {
        while !self.outbox.is_empty() && self.failure.is_none() {
            match self.stream.write(&self.outbox) {
                Ok(written) => drop(self.outbox.drain(..written)),
                Err(error) if is_transient(&error) => return,
                Err(error) => self.failure = Some(error.kind()),
            }
        }
    }

    /// Says no more, but still listens.
    pub(super) fn finish(&mut self) {
        // If this fails, the peer has gone already.
        let _ = self.stream.shutdown(Shutdown::Write);
    }

    /// Gives the peer the whole timeout again.
    pub(super) fn extend(&mut self) {
        self.deadline = Instant::now() + TIMEOUT;
    }

    /// The next message, if one has come. It reads no more than that takes.
    pub(super) fn hear(&mut self) -> Result<Option<Message>, Refusal> {
        self.flush();
        loop {
            if let Some(message) = Message::take(&mut self.inbox)? {
                return Ok(Some(message));
            }
            let mut bytes = [0; 4096];
            let failure = match self.stream.read(&mut bytes) {
                Ok(0) => self.failure,
                Ok(len) => {
                    self.inbox.extend(&bytes[..len]);
                    continue;
                }
                Err(error) if !is_transient(&error) => Some(error.kind()),
                Err(_) if Instant::now() > self.deadline => return Err(Refusal::Silent),
                Err(_) => return Ok(None),
            };
            return Err(match failure {
                None | Some(ErrorKind::BrokenPipe | ErrorKind::ConnectionReset) => Refusal::HungUp,
                Some(kind) => Refusal::Broken(kind),
            });
        }
    }
}

fn is_transient(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted)
}
