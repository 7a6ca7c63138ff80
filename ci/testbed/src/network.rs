//! Network namespaces of the test's own. They have no name, so they vanish with their last user.

use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd};

use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space};

use crate::eventually;
use crate::host::{Requirement, program, root, run};

/// Moves this thread, and all that it starts from now on, into an empty namespace.
#[expect(unsafe_code, reason = "`unshare` can do unsafe things, given other flags")]
pub fn isolate() -> Requirement {
    root()?;
    program("ip")?;
    // SAFETY: the descriptor table stays shared.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNET) }
        .map_err(|error| format!("network namespaces ({error})"))?;
    // Otherwise each interface would send IPv6 solicitations by itself. A kernel without IPv6 has no such file.
    let _ = fs::write("/proc/sys/net/ipv6/conf/default/disable_ipv6", "1");
    Ok(())
}

/// Gives this thread mounts of its own too, with a fresh file system for BPF objects in the usual place.
#[expect(unsafe_code, reason = "as above")]
pub fn isolate_mounts() -> Requirement {
    root().and(program("mount"))?;
    // SAFETY: the descriptor table stays shared.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNS) }
        .map_err(|error| format!("mount namespaces ({error})"))?;
    run("mount --make-rprivate /");
    run("mount -t sysfs sysfs /sys");
    run("mount -t bpf bpf /sys/fs/bpf");
    Ok(())
}

/// A name for an abstract socket that no other test uses.
pub fn socket_name() -> String {
    static NEXT: std::sync::atomic::AtomicU32 = std::sync::atomic::AtomicU32::new(0);
    format!(
        "pollmode-test-{}-{}",
        std::process::id(),
        NEXT.fetch_add(1, std::sync::atomic::Ordering::Relaxed)
    )
}

/// Makes two persistent TAPs. The kernel sends on the second whatever is written to the first.
pub fn joined_taps(first: &str, second: &str) -> Requirement {
    program("tc")?;
    for name in [first, second] {
        run(&format!("ip tuntap add name {name} mode tap multi_queue"));
        run(&format!("ip link set dev {name} up"));
    }
    run(&format!("tc qdisc add dev {first} ingress"));
    run(&format!(
        "tc filter add dev {first} ingress u32 match u32 0 0 action mirred egress redirect dev {second}"
    ));
    Ok(())
}

/// A TCP address on the loopback interface that no other process's test uses.
pub fn own_loopback() -> std::net::SocketAddr {
    let [_, high, middle, low] = std::process::id().to_be_bytes();
    ([127, high | 0x40, middle, low], 7471).into()
}

/// Makes a veth pair in this thread's namespace, and brings it up.
pub fn veth(one: &str, other: &str) {
    veth_with_queues(one, other, 1);
}

/// Two bonds with these `arguments` in a new namespace, each with so many `members`: one over `a0`, `a1` and so on,
/// and one over their peers `b0`, `b1` and so on.
pub fn bonds_over_veths(members: usize, arguments: &str) -> Requirement<[String; 2]> {
    isolate()?;
    (0..members).for_each(|nth| veth(&format!("a{nth}"), &format!("b{nth}")));
    Ok(["a", "b"].map(|end| {
        let member = |nth| format!("member=net_af_packet_{end}{nth}(iface={end}{nth})");
        let members: Vec<_> = (0..members).map(member).collect();
        format!("net_bonding_{end},{},{arguments}", members.join(","))
    }))
}

/// Like [`veth`], with several queues each way. What is sent on one arrives on that of the same number.
pub fn veth_with_queues(one: &str, other: &str, queues: u16) {
    let queues = format!("numtxqueues {queues} numrxqueues {queues}");
    run(&format!("ip link add name {one} {queues} type veth peer name {other} {queues}"));
    run(&format!("ip link set dev {one} up"));
    run(&format!("ip link set dev {other} up"));
    wait_until_up(one);
    wait_until_up(other);
}

/// Waits until the kernel has noticed the interface's carrier.
pub fn wait_until_up(interface: &str) {
    eventually("the link is up", || {
        run(&format!("ip link show dev {interface}")).contains("state UP")
    });
}

/// Another machine: a namespace whose `eth0` is joined to an interface in the caller's.
pub struct Neighbour(File);

impl Neighbour {
    /// Makes one, with the addresses `192.0.2.N` and `2001:db8::N`. Our end is named `near`.
    pub fn new(near: &str, number: u8) -> Self {
        let neighbour = Self::empty();
        neighbour.add_link(near, "eth0");
        neighbour.take_addresses(number);
        neighbour
    }

    /// Like [`Self::new`], but the caller's `interface` moves there and becomes its `eth0`.
    pub fn taking(interface: &str, number: u8) -> Self {
        let neighbour = Self::empty();
        run(&format!("ip link set dev {interface} netns {} name eth0", neighbour.path()));
        neighbour.inside(|| {
            run("ip link set dev eth0 up");
            wait_until_up("eth0");
        });
        neighbour.take_addresses(number);
        neighbour
    }

    /// One with no interface yet.
    pub fn empty() -> Self {
        let make = || isolate().map(|()| File::open("/proc/thread-self/ns/net").unwrap());
        Self(std::thread::spawn(make).join().unwrap().unwrap())
    }

    /// Its name for `ip`.
    pub fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.0.as_raw_fd())
    }

    fn take_addresses(&self, number: u8) {
        self.inside(|| {
            fs::write("/proc/sys/net/ipv6/conf/eth0/disable_ipv6", "0").unwrap();
            run(&format!("ip address add 192.0.2.{number}/24 dev eth0"));
            run(&format!("ip address add 2001:db8::{number}/64 dev eth0 nodad"));
        });
    }

    /// Joins it to this thread's namespace by a veth pair, whose end there is `far`.
    pub fn add_link(&self, near: &str, far: &str) {
        run(&format!("ip link add name {near} type veth peer name {far} netns {}", self.path()));
        run(&format!("ip link set dev {near} up"));
        self.inside(|| {
            run(&format!("ip link set dev {far} up"));
            wait_until_up(far);
        });
        wait_until_up(near);
    }

    /// Runs `work` there. Sockets that it opens stay there.
    pub fn inside<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let visit = || {
            move_into_link_name_space(self.0.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
            work()
        };
        std::thread::scope(|scope| scope.spawn(visit).join().unwrap())
    }

    /// Copies `len` bytes over TCP to `other`, which has the address `to`, and checks every one.
    pub fn copy_to(&self, other: &Self, to: &str, len: usize) {
        use std::io::{Read, Write};
        use std::net::{TcpListener, TcpStream};

        let listener = other.inside(|| TcpListener::bind((to, 0)).unwrap());
        let address = listener.local_addr().unwrap();
        let mut sender =
            self.inside(|| TcpStream::connect_timeout(&address, crate::TIMEOUT).unwrap());
        let (mut receiver, _) = listener.accept().unwrap();
        sender.set_write_timeout(Some(crate::TIMEOUT)).unwrap();
        receiver.set_read_timeout(Some(crate::TIMEOUT)).unwrap();

        let (sent, mut received) = (crate::frames::noise(len as u32, len), Vec::new());
        std::thread::scope(|scope| {
            let sent = &sent;
            scope.spawn(move || sender.write_all(sent).unwrap());
            receiver.read_to_end(&mut received).unwrap();
        });
        assert!(received == sent, "{} of {len} bytes arrived, or they differ", received.len());
    }
}
