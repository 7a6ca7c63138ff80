//! Errors and warnings of set-up. The kernel says only `EINVAL` or `EPERM`; these give the cause and the
//! remedy.

use std::ops::Range;
use std::path::Path;

use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use crate::Error;
use crate::drivers::common::ethtool::Channels;
use crate::drivers::common::interface::{Interface, Snapshot};

/// The largest MTU whose frames fit a page beside XDP's overhead, in the strictest driver, ENA.
const PAGE_MTU: u32 = 3498;
const GRANT: &str =
    "run as root, or `setcap cap_net_raw,cap_net_admin,cap_bpf,cap_ipc_lock+ep PROGRAM`";
const OTHER_DRIVER: &str = "use `net_af_packet` instead";

pub(super) fn no_socket(error: Errno) -> Error {
    match error {
        Errno::PERM | Errno::ACCESS => {
            Error::runtime("an XDP socket needs the CAP_NET_RAW privilege").with_remedy(GRANT)
        }
        Errno::AFNOSUPPORT => {
            Error::runtime("this kernel or sandbox has no AF_XDP").with_remedy(OTHER_DRIVER)
        }
        _ => Error::runtime(format!("cannot open an XDP socket: {error}")),
    }
}

pub(super) fn no_program(error: Errno) -> Error {
    match error {
        Errno::PERM | Errno::ACCESS => {
            Error::runtime("an XDP program needs the CAP_BPF and CAP_NET_ADMIN privileges")
                .with_remedy(format!("{GRANT}; or join a pinned map with `use_pinned_map=1`"))
        }
        _ => Error::runtime(format!("cannot load an XDP program: {error}")).with_remedy(format!(
            "that needs Linux 5.9, and 6.6 for frames longer than a buffer; or {OTHER_DRIVER}"
        )),
    }
}

pub(super) fn no_pinned_map(path: &Path, error: Option<Errno>) -> Error {
    let cause =
        error.map_or("it is not a map of XDP sockets".to_owned(), |error| error.to_string());
    Error::runtime(format!("cannot use the pinned map `{}`: {cause}", path.display())).with_remedy(
        "give `dp_path` the place of an XSKMAP in a bpf file system, which this user may open",
    )
}

pub(super) fn no_pinned_program(interface: &Interface) -> Error {
    Error::runtime(format!("`{}` has no XDP program to use the pinned map", interface.name()))
        .with_remedy("attach the map's program first, or do without `use_pinned_map`")
}

pub(super) fn foreign_program(interface: &Interface, present: Option<(u64, bool)>) -> Error {
    let name = interface.name();
    let id = present.map(|(id, _)| format!(", with id {id}")).unwrap_or_default();
    let hook = if present.is_some_and(|(_, is_generic)| is_generic) { "xdpgeneric" } else { "xdp" };
    Error::runtime(format!("`{name}` has somebody else's XDP program{id}")).with_remedy(format!(
        "stop its owner (`bpftool link` shows one), or if it has none run `ip link set dev {name} {hook} off`; \
         or join its map with `use_pinned_map=1`"
    ))
}

pub(super) fn locked_memory(bytes: usize) -> Error {
    let limit = getrlimit(Resource::Memlock).current.unwrap_or(u64::MAX);
    Error::runtime(format!(
        "the kernel must lock the pool's {} KiB, and this user may lock {} KiB in all",
        bytes >> 10,
        limit >> 10
    ))
    .with_remedy("raise `ulimit -l` or LimitMEMLOCK, or grant CAP_IPC_LOCK; with several ports, `shared_umem=1` locks it once")
}

pub(super) fn cannot_bind(
    interface: &Interface,
    queue: u32,
    error: Errno,
    takes_fragments: bool,
) -> Error {
    let name = interface.name();
    let failure = Error::runtime(format!("cannot take queue {queue} of `{name}`: {error}"));
    match (error, interface.ethtool().channels()) {
        (Errno::BUSY, _) => Error::runtime(format!(
            "queue {queue} of `{name}` is in use by another XDP socket"
        ))
        .with_remedy(
            "stop its owner, which `ss --xdp -p` shows, or choose another with `start_queue`",
        ),
        (Errno::INVAL, None) if queue > 0 => {
            failure.with_remedy("it may have only one queue; take that")
        }
        (Errno::INVAL, _) if takes_fragments => {
            failure.with_remedy("frames longer than a buffer need Linux 6.6; lower the MTU")
        }
        _ => failure.with_remedy("try `force_copy=1`, and look at `dmesg`"),
    }
}

pub(super) fn not_native(interface: &Interface, seen: &Snapshot, error: Errno) -> Error {
    let (name, ethtool) = (interface.name(), interface.ethtool());
    let driver = ethtool.driver().unwrap_or_default();
    let (cause, remedy) = why_not_native(&name, &driver, seen.mtu, ethtool.channels(), error);
    Error::runtime(format!("`{name}` refuses native XDP: {cause}")).with_remedy(remedy)
}

fn why_not_native(
    name: &str,
    driver: &str,
    mtu: u32,
    channels: Option<Channels>,
    error: Errno,
) -> (String, String) {
    let mut obstacles = Vec::new();
    if mtu > PAGE_MTU {
        let fix = format!("`ip link set dev {name} mtu {PAGE_MTU}`");
        obstacles.push((format!("its MTU of {mtu} may not fit a page"), fix));
    }
    // Such a driver keeps a transmit queue for XDP beside each of the kernel's.
    let lacks_tx_queues =
        |channels: &Channels| 2 * channels.count > channels.most && error != Errno::OPNOTSUPP;
    if let Some(Channels { count, most: most @ 2.., kind }) =
        channels.filter(lacks_tx_queues).filter(|_| driver != "veth")
    {
        let fix = format!("`ethtool -L {name} {kind} {}`", most / 2);
        obstacles.push((
            format!("it uses {count} of its {most} channels, and XDP may need as many again"),
            fix,
        ));
    }
    if !obstacles.is_empty() {
        let (causes, fixes): (Vec<_>, Vec<_>) = obstacles.into_iter().unzip();
        return (causes.join(", and "), format!("run {}", fixes.join(" and ")));
    }
    let (cause, remedy) = match (driver, error) {
        ("veth", Errno::RANGE) => ("its other end's MTU is too large", "give both ends the same"),
        ("veth", Errno::NOSPC) => {
            ("its other end has more transmit queues", "give both ends as many, with `ethtool -L`")
        }
        (_, Errno::OPNOTSUPP) => {
            ("its driver has none", "say `mode=skb` to use generic XDP without a warning")
        }
        _ => return (error.to_string(), "look at `dmesg`, or say `mode=skb`".to_owned()),
    };
    (cause.to_owned(), remedy.to_owned())
}

/// Fails if the interface lacks some of `queues`.
pub(super) fn check_queues(interface: &Interface, queues: &Range<u32>) -> Result<(), Error> {
    let name = interface.name();
    match interface.ethtool().channels() {
        Some(Channels { count: count @ 1.., most, kind }) if queues.end > count => {
            let cause = format!("`{name}` has no queue {}, but {count} in all", queues.end - 1);
            let grow = format!(", or run `ethtool -L {name} {kind} {}`", queues.end);
            let grow = if queues.end <= most { &grow } else { "" };
            Err(Error::runtime(cause).with_remedy(format!("take fewer{grow}")))
        }
        _ => Ok(()),
    }
}

/// Warnings about settings that would keep frames from a port that receives on `queues`, or corrupt them.
pub(super) fn warnings(
    interface: &Interface,
    queues: &Range<u32>,
    is_generic: bool,
) -> Vec<String> {
    let (name, ethtool, mut warnings) = (interface.name(), interface.ethtool(), Vec::new());
    if let Some(Channels { count, kind, .. }) =
        ethtool.channels().filter(|all| all.count as usize > queues.len())
    {
        let shrink = format!(", or run `ethtool -L {name} {kind} {}`", queues.end);
        warnings.push(format!(
            "`{name}` has {count} receive queues and the port takes {}, so the others' frames go to the kernel \
             unless another port has them; leave out `start_queue` and `queue_count` to take them all{}",
            queues.len(),
            if queues.start == 0 { &shrink } else { "" }
        ));
    }
    let veth = interface.link_info().filter(|details| details.is("veth"));
    if let Some(details) = veth {
        let peer = details.peer().and_then(|index| interface.name_of(index));
        let is_finished = |peer: &str| {
            Interface::find(peer).is_ok_and(|(peer, _)| !peer.ethtool().finishes_frames())
        };
        if !peer.as_deref().is_some_and(is_finished) {
            let place = if peer.is_some() { "" } else { ", in the namespace of its other end" };
            let uncut = if is_generic { ", and leave TCP uncut" } else { "" };
            warnings.push(format!(
                "`{name}` is a veth, whose other end may leave out VLAN tags and the checksums inside tunnels{uncut}; \
                 run `ethtool -K {} tx off txvlan off`{place}",
                peer.as_deref().unwrap_or("PEER")
            ));
        }
    }
    warnings
}

#[cfg(test)]
mod tests {
    use super::*;

    /// ENA's driver answers `EINVAL` both to a large MTU and to too many channels, and EC2 starts an instance with
    /// both.
    #[test]
    fn each_of_enas_refusals_has_its_command() {
        let diagnostics = |mtu, count| {
            why_not_native(
                "ens5",
                "ena",
                mtu,
                Some(Channels { count, most: 8, kind: "combined" }),
                Errno::INVAL,
            )
            .1
        };
        assert_eq!(
            diagnostics(9001, 8),
            "run `ip link set dev ens5 mtu 3498` and `ethtool -L ens5 combined 4`"
        );
        assert_eq!(diagnostics(3499, 4), "run `ip link set dev ens5 mtu 3498`");
        assert_eq!(diagnostics(3498, 5), "run `ethtool -L ens5 combined 4`");
        assert!(diagnostics(3498, 4).contains("dmesg"));
    }
}
