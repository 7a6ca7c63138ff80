//! The service's end of the control socket.

use std::fs::{self, File, Permissions, TryLockError};
use std::io::{self, BufReader, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::sync::Arc;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::sockopt::socket_peercred;

use super::protocol::{self, CaptureRequest, Reply, Request};
use super::socket_dir;
use crate::base::error::{OrCannot, refuse};
use crate::capture::record;
use crate::service::Shared;
use crate::service::listener::{Connection, Listener};
use crate::service::{Service, printable};
use crate::{Error, ErrorKind, Phase, Result};

const MAX_REQUEST_LEN: u64 = 64 << 10;
const MAX_NAME_LEN: usize = 64;
/// Each capture costs the workers a copy of every packet.
const MAX_CAPTURES: usize = 8;
/// The wait between two reads of a capture's rings, when the last read found few packets.
const POLL_INTERVAL: Timespec = Timespec { tv_sec: 0, tv_nsec: 2_000_000 };

/// A name that no other running instance has. The kernel frees it when the process ends, however it does.
#[derive(Debug)]
pub struct Instance {
    name: String,
    folder: PathBuf,
    _lock: File,
}

impl Instance {
    /// Takes `name`. The error is of the kind [`ErrorKind::Config`] if it is taken or cannot be a name.
    pub fn claim(name: &str) -> Result<Self> {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "._-@".contains(c);
        if !(1..=MAX_NAME_LEN).contains(&name.len()) || !name.chars().all(is_plain) {
            let remedy = format!("use up to {MAX_NAME_LEN} letters, digits, and any of . _ - @");
            return refuse(format!("`{}` cannot name an instance", printable(name)), remedy);
        }
        let folder = socket_dir::find_or_create()?;
        let path = folder.join(format!("{name}.lock"));
        let action = format!("lock `{}`", path.display());
        loop {
            // Whoever can read the file can lock it, and so keep the name from us.
            let opened = File::options().append(true).create(true).mode(0o600).open(&path);
            let lock = opened.or_cannot(&action)?;
            match lock.try_lock() {
                Err(TryLockError::WouldBlock) => {
                    return Err(Error::config(format!("an instance named `{name}` is running"))
                        .with_remedy("give this one another name"));
                }
                locked => locked.or_cannot(&action)?,
            }
            // Its last holder may have removed the file after we opened it.
            if fs::metadata(&path)
                .is_ok_and(|found| lock.metadata().is_ok_and(|held| held.ino() == found.ino()))
            {
                return Ok(Self { name: name.to_owned(), folder, _lock: lock });
            }
        }
    }

    /// Takes `preferred` if it can, and otherwise a name with the process's id in it.
    pub fn claim_like(preferred: &str) -> Result<Self> {
        let others = [preferred, "pollmode"].map(|stem| format!("{stem}-{}", std::process::id()));
        others.iter().fold(Self::claim(preferred), |outcome, name| match outcome {
            Err(error) if error.kind() == ErrorKind::Config => Self::claim(name),
            outcome => outcome,
        })
    }

    /// The name.
    pub fn name(&self) -> &str {
        &self.name
    }

    fn path(&self, extension: &str) -> PathBuf {
        self.folder.join(format!("{}.{extension}", self.name))
    }

    /// Answers for `service` under this name, until the server is dropped.
    pub fn serve(self, service: &Service) -> Result<Server> {
        let path = self.path("sock");
        // A killed process may have left its socket behind.
        let _ = fs::remove_file(&path);
        let listener = socket_dir::with_short_path(&path, |path| UnixListener::bind(path))
            .and_then(|listener| {
                fs::set_permissions(&path, Permissions::from_mode(0o600)).map(|()| listener)
            })
            .or_cannot(format!("listen on `{}`", path.display()))?;
        let (service, captures) = (Arc::clone(&service.shared), Arc::new(()));
        let listener = Listener::open(listener.into(), "pollmode-admin", move |connection| {
            answer(connection, &service, &captures)
        })?;
        Ok(Server { _listener: listener, _instance: self })
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        // Leftover files do no harm.
        let _ = ["sock", "lock"].map(|extension| fs::remove_file(self.path(extension)));
    }
}

/// A listening control socket. Drop it after its service has stopped, so that captures get the last packets.
pub struct Server {
    _listener: Listener,
    _instance: Instance,
}

impl std::fmt::Debug for Server {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Server").finish_non_exhaustive()
    }
}

/// Each running capture holds a clone of `captures`, which therefore counts them.
fn answer(connection: &Connection, service: &Arc<Shared>, captures: &Arc<()>) -> io::Result<()> {
    let fail = |cause: &str, remedy: &str| {
        let error = Error::runtime(cause).with_remedy(remedy);
        protocol::send(connection, &Reply::<()>::of(Err(error)))
    };
    let request = protocol::receive(&mut BufReader::new(connection.take(MAX_REQUEST_LEN)));
    // The socket's mode is not enough, since it is set a moment after the bind.
    let user = socket_peercred(connection)?.uid;
    if !user.is_root() && user != rustix::process::geteuid() {
        return fail("the instance is another user's", "run this as that user, or as root");
    }
    match request {
        Ok(Request::Stats) => protocol::send(connection, &Reply::Done(service.snapshot())),
        Ok(Request::Reload) => connection
            .set_long_lived()
            .and_then(|()| protocol::send(connection, &Reply::of(service.reload()))),
        Ok(Request::Capture(request)) => {
            let running = Arc::clone(captures);
            if Arc::strong_count(&running) > 1 + MAX_CAPTURES {
                return fail(&format!("{MAX_CAPTURES} captures are running"), "end one");
            }
            capture(connection, service, &request)
        }
        Err(_) => fail(
            "the instance does not understand the request",
            "use the pollmode that it was started with",
        ),
    }
}

fn capture(
    mut connection: &Connection,
    service: &Shared,
    request: &CaptureRequest,
) -> io::Result<()> {
    let begun =
        service.port_named(&request.port).and_then(|port| port.capture(&request.selection()?));
    protocol::send(connection, &Reply::of(begun.as_ref().map(drop).map_err(Error::clone)))?;
    let Ok(mut capture) = begun else { return Ok(()) };
    connection.set_long_lived()?;
    let (mut pause, mut is_last) = (POLL_INTERVAL, false);
    while !is_last {
        // The client asks for the end by closing its half.
        is_last = poll(&mut [PollFd::new(connection, PollFlags::IN)], Some(&pause))
            .is_ok_and(|ready| ready > 0)
            || service.has_stopped()
            || capture.port.state().phase == Phase::Closed;
        if is_last {
            capture.port.state().end_capture(&capture.session);
        }
        let packets = capture.read();
        pause.tv_nsec = if packets.len() < 256 { POLL_INTERVAL.tv_nsec } else { 0 };
        if !packets.is_empty() {
            let mut batch = [capture.lost(), packets.len() as u64].map(u64::to_ne_bytes).concat();
            packets.iter().for_each(|packet| record::write(packet, &mut batch));
            connection.write_all(&batch)?;
        }
    }
    connection.write_all(&[capture.lost(), 0].map(u64::to_ne_bytes).concat())
}

#[cfg(test)]
mod tests {
    use std::net::Shutdown;
    use std::os::unix::net::UnixStream;

    use super::*;
    use crate::service::{ForwardEntry, Outline, PortEntry};
    use crate::{Burst, Config, Context, Idle, Plan, PortConfig, QueueId, Stream, WorkerConfig};

    /// A service with one ring port, which one worker polls.
    fn ring_service() -> Service {
        let mut config = Config { idle: Idle::Sleep, ..Config::default() };
        let queue =
            QueueId::new(config.add_port("net_ring0".parse().unwrap(), PortConfig::default()), 0);
        config.workers.push(WorkerConfig::new([Stream::new(queue, None)]));
        let outline = Outline {
            plan: Plan::new(config).unwrap(),
            ports: vec![PortEntry { name: "net_ring0".into(), ..PortEntry::default() }],
            forwards: vec![ForwardEntry {
                name: "sink".into(),
                mode: "io".into(),
                ..ForwardEntry::default()
            }],
            owners: vec![vec![0]],
            channels: Vec::new(),
            exits_on_eof: false,
            eof_linger: None,
            metrics: None,
            path: PathBuf::new(),
        };
        let sink = |_: &mut Burst, _: &mut Context<'_>| ();
        Service::open(Arc::new(outline), |resources| resources.runtime.launch(|_| sink)).unwrap()
    }

    #[test]
    fn fuzz_control_socket() {
        let (service, captures) = (ring_service(), Arc::new(()));
        let mut capture = CaptureRequest::new("net_ring0");
        capture.filter = "eth / ipv4 src is 10.0.0.1 / udp dst is 53 / end".into();
        let requests = [Request::Stats, Request::Reload, Request::Capture(capture)];
        let examples = requests.map(|request| serde_json::to_string(&request).unwrap() + "\n");
        pollmode_fuzz::bytes(1000, examples, |bytes| {
            let (mut client, server) = UnixStream::pair().unwrap();
            client.write_all(bytes).and_then(|()| client.shutdown(Shutdown::Write)).unwrap();
            answer(&Connection::new(server.into()), &service.shared, &captures).unwrap();
            protocol::receive::<Reply<serde_json::Value>>(&mut BufReader::new(client)).unwrap();
            // What a client reads of a capture.
            let _ = record::read(&mut &*bytes);
        });
        assert!(!service.shared.has_stopped());
    }
}
