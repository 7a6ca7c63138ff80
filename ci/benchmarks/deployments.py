"""A running service: sleeping, and being captured."""

import contextlib
import json
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from .harness import CPUS, compare, output_of, running, summary, veth_pair

NULL_DEPLOYMENT = """ports.a = { driver = "null" }
ports.b = { driver = "null" }
forward = [{ from = "a", to = "b", bidirectional = true }]"""
BRIDGE = """ports.a = { driver = "af_packet", iface = "rx" }
ports.b = { driver = "af_packet", iface = "out" }
forward = [{ from = "a", to = "b", bidirectional = true }]"""


@contextlib.contextmanager
def deployed(pollmode, text, idle, prefix=()):
    """Runs a deployment with its worker on the last CPU. Yields its process id, and the command that reaches it."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "bench.toml").write_text(f'workers = {{ idle = "{idle}", cpus = {CPUS[-1]} }}\n{text}')
        command = ["env", f"POLLMODE_RUNTIME_DIR={folder}", pollmode]
        with running([*prefix, *command, "run", f"{folder}/bench.toml"], stdout=subprocess.PIPE) as process:
            next(line for line in process.stdout if line.startswith("Forwarding"))
            yield json.loads(output_of(*command, "stats", "--json"))["pid"], command


def deployed_rate(command):
    """Millions of packets a second that an instance sends, over one second."""
    readings = []
    for pause in (0.3, 1):
        time.sleep(pause)
        stats = json.loads(output_of(*command, "stats", "--json"))
        readings.append((sum(port["tx"]["packets"] for port in stats["ports"]), stats["seconds"]))
    return (readings[1][0] - readings[0][0]) / (readings[1][1] - readings[0][1]) / 1e6


def idling(pollmode, rounds):
    """`idle = "sleep"` against "poll": with no traffic, under load, and for a frame that finds the worker asleep."""
    if os.geteuid() != 0 or len(CPUS) < 2:
        print(f"{'idle':15} not measured: it needs root and two CPUs")
        return False
    shares, rates, delays = [], {}, {}
    with veth_pair() as inside, tempfile.NamedTemporaryFile() as result:
        output_of(*inside, "ip", "link", "add", "name", "out", "up", "type", "veth", "peer", "name", "back")
        output_of(*inside, "ip", "link", "set", "dev", "back", "up")
        tester = [f"--cpus={CPUS[0]}", "--tx=net_af_packet0,iface=tx"]
        for nth in range(3 * rounds):
            for idle in ("sleep", "poll")[::(-1) ** nth]:
                with deployed(pollmode, NULL_DEPLOYMENT, idle) as (_, command):
                    rates.setdefault("null", {}).setdefault(idle, []).append(deployed_rate(command))
                with deployed(pollmode, BRIDGE, idle, inside) as (pid, command):
                    with running([*inside, pollmode, "gen", *tester, "--rate=max", "--duration=5s"], stdout=subprocess.DEVNULL):
                        rates.setdefault("af_packet", {}).setdefault(idle, []).append(deployed_rate(command))
                    if nth >= rounds:
                        continue
                    output_of(*inside, pollmode, "bench", "latency", *tester, "--rx=net_af_packet1,iface=back", "--rate=500pps",
                              "--sizes=64", "--trial=2s", "--repeat=1", f"--json={result.name}", stderr=subprocess.DEVNULL)
                    delays.setdefault(idle, []).append(json.loads(Path(result.name).read_text())["results"][0]["latency_ns"])
                    if idle == "sleep":
                        def used():
                            return sum(int(file.read_text().split()[0]) for file in Path(f"/proc/{pid}/task").glob("*/schedstat"))
                        before = used()
                        time.sleep(3)
                        shares.append((used() - before) / 3e7)

    met = statistics.median(shares) < 1
    print(f"{'idle':15} {summary(shares)}% of a CPU without traffic  must be under 1%: {'met' if met else 'MISSED'}")
    for name, each in rates.items():
        met &= compare(f"idle-{name}", 0.95, 1, each["sleep"], {'idle = "poll"': each["poll"]})
    for percentile in ("p50", "p99"):
        added = [(asleep[percentile] - awake[percentile]) / 1e3 for asleep, awake in zip(delays["sleep"], delays["poll"])]
        polling = statistics.median(awake[percentile] / 1e3 for awake in delays["poll"])
        print(f"{'idle-wake':15} {percentile}: sleeping adds {summary(added, 1)} us to {polling:.1f}")
    return met


def capturing(pollmode, rounds):
    """Null ports while one is captured, by a reader that keeps reading and by one that has stopped."""
    rates = {}
    for _ in range(rounds):
        with deployed(pollmode, NULL_DEPLOYMENT, "poll") as (_, command):
            rates.setdefault("off", []).append(deployed_rate(command))
            for reader, output in [("reading", subprocess.DEVNULL), ("stopped", subprocess.PIPE)]:
                with subprocess.Popen([*command, "capture", "--port=a", "-w-"], stdout=output, stderr=subprocess.DEVNULL) as capture:
                    rates.setdefault(reader, []).append(deployed_rate(command))
                    capture.kill()
    for reader, each in rates.items():
        print(f"{'capture':15} {reader:8} {summary(each, 1)} M/s")
    return True
