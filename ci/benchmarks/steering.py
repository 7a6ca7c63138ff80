"""Deployments that steer: eight matches against plain forwarding, and the time to fail over."""

import contextlib
import ctypes
import fcntl
import os
import random
import socket
import statistics
import struct
import subprocess
import time
from collections.abc import Iterator

from .captures import write_udp
from .deployments import deployed, deployed_rate
from .harness import CPUS, SCRATCH, compare, output_of, running, summary, veth_pair

# Each takes an eighth of the capture, so a packet meets 4.5 of them on average.
MATCHES = ["udp port 53", "dst net 10.1.0.0/16", "udp dst portrange 5000-5999", "src host 192.0.2.1",
           "udp src port 123", "net 172.16.0.0/12 and udp port 514", "tcp port 443 or udp port 443", "udp"]
CLONE_NEWNET = 0x4000_0000
SET_FLAGS, UP = 0x8914, 1


def flow(dice: random.Random) -> tuple[bytes, bytes, int, int]:
    """A connection that one of the matches, chosen at random, is the first to take."""
    source, destination = (b"\x64" + dice.randbytes(3) for _ in range(2))
    one, other = (dice.randrange(10_000, 65_536) for _ in range(2))
    return dice.choice([
        (source, destination, one, 53), (source, b"\x0a\x01" + destination[2:], one, other),
        (source, destination, one, dice.randrange(5000, 6000)), (bytes([192, 0, 2, 1]), destination, one, other),
        (source, destination, 123, other), (b"\xac\x10" + source[2:], destination, one, 514),
        (source, destination, one, 443), (source, destination, one, other),
    ])


def matches(pollmode: str, rounds: int) -> bool:
    """A capture into null ports, from memory and from its file: all to one port, or by eight matches to four."""
    dice = random.Random(8)
    write_udp(SCRATCH / "matches.pcap", [flow(dice) for _ in range(200_000)])
    outputs = [f"out{nth}" for nth in range(4)]
    nulls = [f'ports.{name} = {{ driver = "null" }}\n' for name in outputs]

    def forwards(targets: list[str]) -> str:
        tables = (f'[[forward]]\nname = "m{nth}"\nfrom = "in"\nmatch = "{text}"\nto = {targets[nth % len(targets)]}\n' for nth, text in enumerate(MATCHES))
        return "".join([*nulls, *tables])

    texts = {
        "plain": nulls[0] + 'forward = [{ from = "in", to = "out0" }]',
        "matches": forwards([f'"{name}"' for name in outputs]),
        "matches-hashed": forwards([str(outputs)]),
    }
    met = True
    for source, preload in [("from memory", ""), ("from the file", ", preload_mib = 0")]:
        port = f'ports.in = {{ driver = "pcap", rx_pcap = "{SCRATCH}/matches.pcap", infinite_rx = true{preload} }}\n'
        rates: dict[str, list[float]] = {name: [] for name in texts}
        for nth in range(rounds):
            for name in list(texts)[::(-1) ** nth]:
                with deployed(pollmode, port + texts[name], "sleep") as (_, command):
                    rates[name].append(deployed_rate(command))
        plain = {f"plain forwarding, {source}": rates["plain"]}
        met &= compare("matches", 0.5, 1, rates["matches"], plain)
        compare("matches-hashed", 0, 0, rates["matches-hashed"], plain)
    return met


@contextlib.contextmanager
def packet_socket(namespace: str, interface: str) -> Iterator[socket.socket]:
    """A socket stays in the namespace that it was made in."""
    libc = ctypes.CDLL(None)
    with open("/proc/self/ns/net") as own, open(f"/run/netns/{namespace}") as other:
        if libc.setns(other.fileno(), CLONE_NEWNET) != 0:
            raise OSError(f"cannot enter {namespace}")
        try:
            wire = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
            wire.bind((interface, 3))
        finally:
            libc.setns(own.fileno(), CLONE_NEWNET)
    with wire:
        wire.settimeout(5)
        yield wire


def failover(pollmode: str, rounds: int) -> bool:
    """From just before one of four outputs loses its carrier until the standby's far end has a frame."""
    if os.geteuid() != 0 or len(CPUS) < 2:
        print(f"{'failover':15} not measured: it needs root and two CPUs")
        return False
    names, dice, times = ["a", "b", "c", "d", "spare"], random.Random(4), []
    ports = "".join(f'ports.{name} = {{ driver = "af_packet", iface = "{name}" }}\n' for name in ["rx", *names])
    text = f'{ports}forward = [{{ from = "rx", to = {names[:4]}, standby = "spare", return_after = "0s" }}]'
    with veth_pair() as inside:
        for name in names:
            output_of(*inside, "ip", "link", "add", "name", name, "up", "type", "veth", "peer", "name", f"far-{name}")
            output_of(*inside, "ip", "link", "set", "dev", f"far-{name}", "up")
        traffic = [*inside, pollmode, "gen", f"--cpus={CPUS[0]}", "--tx=net_af_packet0,iface=tx", "--rate=50kpps", "--flows=10000"]
        for _ in range(rounds):
            with deployed(pollmode, text, "sleep", inside), running(traffic, stdout=subprocess.DEVNULL):
                for name in names[:4]:
                    # At any moment of the supervisor's period, and often within a second of the last change.
                    time.sleep(dice.uniform(0.3, 1.3))
                    with packet_socket(inside[-1], "far-spare") as wire:
                        start = time.perf_counter()
                        fcntl.ioctl(wire, SET_FLAGS, struct.pack("16sH22x", f"far-{name}".encode(), 0))
                        wire.recv(64)
                        times.append((time.perf_counter() - start) * 1e3)
                        fcntl.ioctl(wire, SET_FLAGS, struct.pack("16sH22x", f"far-{name}".encode(), UP))
    met = max(times) < 100
    print(f"{'failover':15} {summary(times, 1)} ms, mean {statistics.mean(times):.1f}, in {len(times)} cuts  all must be under 100: {'met' if met else 'MISSED'}")
    return met
