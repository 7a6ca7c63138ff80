"""The time and the memory that it takes to start."""

import os
import re
import statistics
import subprocess
import time
from pathlib import Path

from .captures import write_flows
from .forwarding import NULL_PORTS
from .harness import SCRATCH, output_of


def cost(pollmode, rounds):
    """Two null ports with default settings: the time to the first packet, and the memory."""
    times, sizes = [], []
    for _ in range(rounds):
        # A whole run that forwarded something bounds the time to the first packet from above.
        start = time.perf_counter()
        text = output_of(pollmode, *NULL_PORTS, "--", "--duration=2ms", stderr=subprocess.DEVNULL)
        forwarded = int(re.findall(r"TX-packets: (\d+)", text)[-1])
        times.append((time.perf_counter() - start) * 1e3 if forwarded else float("inf"))

        command = [pollmode, *NULL_PORTS, "--", "--duration=1s"]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
            time.sleep(0.5)
            status = Path(f"/proc/{process.pid}/status").read_text()
        sizes.append(sum(int(size) for size in re.findall(r"(?:VmHWM|HugetlbPages):\s+(\d+)", status)) / 1024)

    met = True
    for name, values, unit, limit in [("first packet", times, "ms", 50), ("resident", sizes, "MiB", 32)]:
        value = statistics.median(values)
        met &= value < limit
        verdict = "met" if value < limit else "MISSED"
        print(f"{name:15} {value:8.1f} {unit} ({min(values):.1f} to {max(values):.1f})  must be under {limit}: {verdict}")
    return met


def growth(pollmode, rounds):
    """Whole runs that forward for 2 ms, with the usual ports, queues and rules, ten times as many, and a hundred."""
    def rules(count):
        write_flows(SCRATCH, count)
        return [*NULL_PORTS, "--", f"--cmdline-file-noecho={SCRATCH}/{count}.rules"]

    def with_own_pools(count):
        return [*(f"--vdev=net_memif{nth},socket=pollmode-bench-{os.getpid()},id={nth},zero-copy=yes,rsize=6" for nth in range(count)), "--"]

    kinds = [
        ("ports", 4, lambda count: [*(f"--vdev=net_null{nth}" for nth in range(count)), "--"]),
        ("ports with own pools", 4, with_own_pools),
        ("queues", 4, lambda count: [*NULL_PORTS, "--", f"--rxq={count}", f"--txq={count}"]),
        ("rules", 1000, rules),
    ]
    met = True
    for name, usual, flags in kinds:
        costs = []
        for count in (usual, 10 * usual, 100 * usual):
            command, runs = [pollmode, "--no-huge", *flags(count), "--duration=2ms"], []
            for _ in range(rounds):
                start = time.perf_counter()
                output_of("time", "-f%M", "-o", SCRATCH / "peak", *command, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
                runs.append(((time.perf_counter() - start) * 1e3, int((SCRATCH / "peak").read_text()) / 1024))
            costs.append([statistics.median(each) for each in zip(*runs)])
            print(f"{'growth':15} {count:6} {name}: {costs[-1][0]:.0f} ms, {costs[-1][1]:.0f} MiB", flush=True)
        met &= all(tenfold <= 10 * first for first, tenfold in zip(*costs[:2]))
    print(f"{'growth':15} ten times as many must cost at most ten times as much: {'met' if met else 'MISSED'}")
    return met
