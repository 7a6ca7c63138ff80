"""The example programs."""

import ipaddress
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from .captures import write_udp
from .deployments import deployed_rate
from .forwarding import Case, NULL_PORTS, rate
from .harness import program, compare, running, summary


def example_rate(pollmode, *command):
    """Millions of packets a second that an example sends."""
    with tempfile.TemporaryDirectory() as folder:
        inside = ["env", f"POLLMODE_RUNTIME_DIR={folder}"]
        with running([*inside, *command], stdout=subprocess.DEVNULL) as process:
            while not list(Path(folder).glob("*.sock")):
                if process.poll() is not None:
                    sys.exit(f"{' '.join(command)} has ended")
                time.sleep(0.01)
            return deployed_rate([*inside, pollmode])


def closures(pollmode, testpmd, rounds):
    """macswap as a user's closure, against the built-in mode."""
    forwarder, ours, theirs = program("pollmode-examples", "forwarder"), [], []
    case = Case(0, 0, [(NULL_PORTS, ["--forward-mode=macswap"])], "Tx-pps")
    runs = [
        lambda: ours.append(example_rate(pollmode, forwarder, "net_null0", "net_null1", "macswap")),
        lambda: theirs.append(rate(testpmd, case, 256, [])),
    ]
    for nth in range(3 * rounds):
        for run in runs[::(-1) ** nth]:
            run()
    return compare("closure", 0.95, 1, ours, {"--forward-mode=macswap": theirs})


def routing(pollmode, rounds):
    """The example router with 100,000 routes, and the closure's macswap, on one capture that hits them all at random."""
    examples, dice, prefixes = {name: program("pollmode-examples", name) for name in ["router", "forwarder"]}, random.Random(9), set()
    while len(prefixes) < 100_000:
        length = dice.choice([16, 19, 20, 21, 22, 22, 23, 23] + [24] * 12)
        prefixes.add((dice.randrange(11 << 24, 192 << 24) >> 32 - length << 32 - length, length))
    with tempfile.TemporaryDirectory() as folder:
        devices = [f"net_pcap0,rx_pcap={folder}/routed.pcap,infinite_rx=1", "net_null1,no-rx=1"]
        lines = [f"port {devices[0]} 192.0.2.1/24", f"port {devices[1]} 198.51.100.1/24"]
        lines += [f"neighbour 198.51.100.{host} 02:00:00:00:00:{host:02x}" for host in range(2, 18)]
        lines += [f"route {ipaddress.ip_network(prefix)} 198.51.100.{dice.randrange(2, 18)}" for prefix in sorted(prefixes)]
        Path(folder, "routes").write_text("\n".join(lines))
        hosts = [start + dice.randrange(1 << 32 - length) for start, length in 3 * sorted(prefixes)]
        dice.shuffle(hosts)
        write_udp(f"{folder}/routed.pcap", [(bytes([192, 0, 2, 2]), host.to_bytes(4, "big"), 9, 9) for host in hosts])
        routed, swapped = [], []
        for _ in range(rounds):
            routed.append(example_rate(pollmode, examples["router"], f"{folder}/routes"))
            swapped.append(example_rate(pollmode, examples["forwarder"], *devices, "macswap"))
    added = [1e3 / own - 1e3 / other for own, other in zip(routed, swapped)]
    print(f"{'router':15} {summary(routed, 1)} M/s, against {summary(swapped, 1)} for macswap: {summary(added, 0)} ns more a packet")
    return True
