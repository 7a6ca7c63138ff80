//! The other end of the control socket.

use std::io::{self, BufReader, Read};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::de::DeserializeOwned;

use super::protocol::{self, CaptureRequest, Reply, Request};
use super::socket_dir::{self, Instance};
use crate::capture::{Captured, record};
use crate::service::printable;
use crate::service::snapshot::Snapshot;
use crate::{Error, Result, logging};

const TIMEOUT: Duration = Duration::from_secs(15);
/// Devices can take long to open.
const RELOAD_TIMEOUT: Duration = Duration::from_mins(5);

/// A client of one running instance. Each call makes a new connection, so the client outlives a restart.
#[derive(Clone, Debug)]
pub struct Client {
    name: String,
    instance: Instance,
}

impl Client {
    /// Finds the instance with this name or, with none, the only one. Root finds another user's if it has none
    /// itself, or by the name `NAME@UID`.
    pub fn find(name: Option<&str>) -> Result<Self> {
        let (mut found, is_barred) = socket_dir::instances();
        let label =
            |it: &Instance| it.user.map_or(it.name.clone(), |user| format!("{}@{user}", it.name));
        // A bare name is never another user's, who could otherwise stand in for a service that is down.
        let is_wanted = |it: &&Instance| name.is_none_or(|name| name == label(it));
        if !found.iter().any(|it| is_wanted(&it)) {
            found.extend(socket_dir::instances_of_others());
        }
        let names: Vec<_> = found.iter().map(|it| printable(&label(it))).collect();
        let wanted: Vec<_> = found.iter().filter(is_wanted).collect();
        match (wanted.first(), name) {
            (Some(_), None) if wanted.len() > 1 => {
                Err(Error::config(format!("{} instances are running", found.len()))
                    .with_remedy(format!("name one with --instance: {}", names.join(", "))))
            }
            (Some(&instance), _) => {
                if name.is_none() && instance.user.is_some() {
                    logging::warn!(
                        "this is `{}`, another user's instance",
                        printable(&label(instance))
                    );
                }
                Ok(Self { name: printable(&label(instance)), instance: instance.clone() })
            }
            (None, Some(name)) if !found.is_empty() => {
                Err(Error::runtime(format!("no instance is named `{}`", printable(name)))
                    .with_choices(name, names.iter().map(String::as_str)))
            }
            (None, _) if is_barred => Err(Error::runtime("no instance of this user's is running")
                .with_remedy("run this as the instance's user, or with sudo")),
            (None, _) => Err(Error::runtime("no instance is running")
                .with_remedy("start one with `pollmode run FILE`")),
        }
    }

    /// The instance's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its counts and its state.
    pub fn snapshot(&self) -> Result<Snapshot> {
        Ok(self.ask(&Request::Stats, TIMEOUT)?.0)
    }

    /// Has the instance load its file again, and waits for the result. Returns what has changed.
    pub fn reload(&self) -> Result<Vec<String>> {
        Ok(self.ask(&Request::Reload, RELOAD_TIMEOUT)?.0)
    }

    /// Starts a capture.
    pub fn capture(&self, request: &CaptureRequest) -> Result<RemoteCapture> {
        let ((), input) = self.ask(&Request::Capture(request.clone()), TIMEOUT)?;
        Ok(RemoteCapture { input, lost: 0, client: self.clone() })
    }

    fn ask<T: DeserializeOwned>(
        &self,
        request: &Request,
        timeout: Duration,
    ) -> Result<(T, BufReader<UnixStream>)> {
        let exchange = || {
            let stream = self.instance.connect()?;
            stream.set_read_timeout(Some(timeout))?;
            protocol::send(&stream, request)?;
            let mut input = BufReader::with_capacity(1 << 18, stream);
            let reply: Reply<T> = match self.instance.user {
                Some(_) => protocol::receive_untrusted(&mut input)?,
                None => protocol::receive(&mut input)?,
            };
            Ok((reply, input))
        };
        let (reply, input) = exchange().map_err(|error| self.silent(&error))?;
        Ok((reply.into_result()?, input))
    }

    fn silent(&self, error: &io::Error) -> Error {
        let why = match error.kind() {
            io::ErrorKind::WouldBlock => "does not answer".to_owned(),
            io::ErrorKind::UnexpectedEof => "has hung up".to_owned(),
            _ => format!("cannot be reached: {error}"),
        };
        Error::runtime(format!("instance `{}` {why}", self.name))
            .with_remedy("see that it still runs, and read its log")
    }
}

/// A capture in another process. It ends when dropped.
#[derive(Debug)]
pub struct RemoteCapture {
    input: BufReader<UnixStream>,
    lost: u64,
    client: Client,
}

impl RemoteCapture {
    /// Waits up to `timeout` for the next copies. Returns `None` once the capture has ended.
    pub fn read(&mut self, timeout: Duration) -> Result<Option<Vec<Captured>>> {
        let timeout = Timespec::try_from(timeout).ok();
        let is_ready = || {
            poll(&mut [PollFd::new(self.input.get_ref(), PollFlags::IN)], timeout.as_ref())
                .is_ok_and(|ready| ready > 0)
        };
        if self.input.buffer().is_empty() && !is_ready() {
            return Ok(Some(Vec::new()));
        }
        self.read_batch().map_err(|error| self.client.silent(&error))
    }

    fn read_batch(&mut self) -> io::Result<Option<Vec<Captured>>> {
        let mut words = [[0; 8]; 2];
        self.input.read_exact(words.as_flattened_mut())?;
        let [lost, count] = words.map(u64::from_ne_bytes);
        self.lost = lost;
        (count > 0).then(|| (0..count).map(|_| record::read(&mut self.input)).collect()).transpose()
    }

    /// Asks for the end. The copies that are on their way can still be read.
    pub fn finish(&self) {
        // If the instance has gone, the next read says so.
        let _ = self.input.get_ref().shutdown(Shutdown::Write);
    }

    /// The copies that there was no room for so far. The packets themselves went on.
    pub fn lost(&self) -> u64 {
        self.lost
    }
}
