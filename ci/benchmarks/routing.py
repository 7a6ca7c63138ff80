"""The example router against dpdk-l3fwd, and the route table alone against rte_fib."""

import contextlib
import functools
import json
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

from .captures import write_udp
from .harness import CPUS, SCRATCH, build, compare, output_of, program, running, summary
from .library import example_rate
from .peers import compiled
from .route_files import NEXT_HOPS, table, text_of

DEVICES = [f"net_pcap0,rx_pcap={SCRATCH}/routed.pcap,infinite_rx=1", "net_null1,no-rx=1"]
EAL = ["--no-pci", "--in-memory", f"--lcores=0@{CPUS[-1]}"]
VECTOR_WIDTHS = ["--force-max-simd-bitwidth=256", "--force-max-simd-bitwidth=512"]
# By the bits in an address.
SENDERS = {32: socket.inet_aton("192.0.2.2"), 128: socket.inet_pton(socket.AF_INET6, "2001:db8:1::2")}
GATEWAYS = {32: "198.51.100.{}", 128: "2001:db8:2::{}"}


def write_inputs(bits: int, count: int) -> None:
    made, gateways = table(bits, count), [GATEWAYS[bits].format(2 + hop) for hop in range(NEXT_HOPS)]
    lines = [f"port {DEVICES[0]} 192.0.2.1/24 2001:db8:1::1/64", f"port {DEVICES[1]} 198.51.100.1/24 2001:db8:2::1/64"]
    lines += [f"neighbour {gateway} 02:00:00:00:00:{nth:02x}" for nth, gateway in enumerate(gateways)]
    (SCRATCH / "router.txt").write_text("\n".join(lines + [f"route {prefix} {gateways[hop]}" for prefix, hop in made.routes]))
    # l3fwd's next hop is a port, and it needs a route of each version.
    for each, other in [(32, "192.0.2.0/24"), (128, "2001:db8:1::/64")]:
        prefixes = [prefix for prefix, _ in made.routes] if each == bits else [other]
        (SCRATCH / f"l3fwd{each}.txt").write_text("".join(f"R{prefix} 1\n" for prefix in prefixes))
    write_udp(SCRATCH / "routed.pcap", [(SENDERS[bits], host, 9, 9) for host in made.destinations])


def l3fwd_rate(l3fwd: str, width: str) -> float:
    """Millions of packets a second that it sends on the null port, by its telemetry."""
    rules = [f"--rule_ipv4={SCRATCH}/l3fwd32.txt", f"--rule_ipv6={SCRATCH}/l3fwd128.txt"]
    options = ["-p", "3", "--config=(0,0,0),(1,0,0)", "--lookup=fib", "--parse-ptype", *rules]
    command = [l3fwd, *EAL, width, *(f"--vdev={device}" for device in DEVICES), "--", *options]
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        process = stack.enter_context(running(["env", f"RUNTIME_DIRECTORY={folder}", *command], stdout=subprocess.DEVNULL))
        telemetry = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))

        def wait_until(condition: Callable[[], bool]) -> None:
            while not condition():
                if process.poll() is not None:
                    sys.exit(f"no rate from: {' '.join(command)}\ndocs/performance.md has the constants to change")
                time.sleep(0.05)

        def sent(port: int) -> int:
            telemetry.send(f"/ethdev/stats,{port}".encode())
            return (json.loads(telemetry.recv(1 << 16))["/ethdev/stats"] or {}).get("opackets", 0)

        wait_until(lambda: telemetry.connect_ex(f"{folder}/dpdk/rte/dpdk_telemetry.v2") == 0)
        telemetry.recv(1 << 16)
        wait_until(lambda: sent(1) > 0)
        readings = []
        for pause in (0.3, 1):
            time.sleep(pause)
            readings.append((sent(1), time.perf_counter()))
        if sent(0) > 0:
            sys.exit(f"{l3fwd} found no route for some packets")
    return (readings[1][0] - readings[0][0]) / (readings[1][1] - readings[0][1]) / 1e6


def router(name: str, pollmode: str, l3fwds: list[str], rounds: int) -> bool:
    bits, counts, must, goal = (128, [200_000], 1.2, 2.0) if name == "router6" else (32, [100_000, 1_000_000], 1.5, 2.5)
    if not l3fwds:
        print(f"{name:15} not measured: it needs --l3fwd")
        return False
    example, met = program("pollmode-examples", "router"), True
    for count in counts:
        write_inputs(bits, count)
        widths = {l3fwd: max(VECTOR_WIDTHS, key=functools.partial(l3fwd_rate, l3fwd)) for l3fwd in l3fwds}
        ours: list[float] = []
        theirs: dict[str, list[float]] = {}
        for _ in range(rounds):
            ours.append(example_rate(pollmode, example, str(SCRATCH / "router.txt")))
            for l3fwd, width in widths.items():
                theirs.setdefault(f"{l3fwd} {width}", []).append(l3fwd_rate(l3fwd, width))
        met &= compare(f"{name} {count // 1000}k", must, goal, ours, theirs)
    return met


def route_tables(peers: list[str], rounds: int) -> bool:
    """Lookups alone, and the time and memory that the routes take."""
    own = ["taskset", "-c", str(CPUS[-1]), build("bench", "--no-run", "-p", "pollmode-lookup", "--bench", "routes")["routes"]]
    files, costs, met = [SCRATCH / "routes.txt", SCRATCH / "addresses.txt"], {}, True

    def run(command: list[str]) -> list[str]:
        return output_of(*command, *files, stderr=subprocess.DEVNULL).split()[-4:]

    for bits, count in [(32, 100_000), (32, 1_000_000), (128, 20_000), (128, 200_000)]:
        name, made = f"routes{6 if bits == 128 else ''} {count // 1000}k", table(bits, count)
        files[0].write_text("".join(f"{prefix} {hop}\n" for prefix, hop in made.routes))
        files[1].write_text("".join(f"{text_of(host)}\n" for host in made.destinations))
        commands = {"pollmode": own}
        for peer in peers:
            choices = [[compiled(peer, "routes", static=True), *EAL, width, "--"] for width in VECTOR_WIDTHS]
            commands[peer] = max(choices, key=lambda command: float(run(command)[0]))
        runs = [{owner: run(command) for owner, command in commands.items()} for _ in range(rounds)]
        if len({figures[1] for each in runs for figures in each.values()}) != 1:
            sys.exit(f"the answers differ: {runs[0]}")
        rates, seconds, sizes = ({owner: [float(each[owner][nth]) for each in runs] for owner in commands} for nth in (0, 2, 3))
        compare(name, 0, 0, rates.pop("pollmode"), rates)
        for owner in commands:
            print(f"{name:15} load in {summary(seconds[owner])} s, and take {sizes[owner][0] / 2**20:.0f} MiB  {owner}", flush=True)
        costs[bits, count] = own_seconds, own_size = statistics.median(seconds["pollmode"]), sizes["pollmode"][0]
        fewer = costs.get((bits, count // 10), costs[bits, count])
        holds = own_seconds < 2 and own_size <= 1.5 * min(sizes[peer][0] for peer in peers) and own_size <= 10 * fewer[1] and own_seconds <= 10 * fewer[0]
        print(f"{name:15} must take under 2 s, 1.5 times DPDK's memory, and ten times a tenth's: {'met' if holds else 'MISSED'}")
        met &= holds
    return met
