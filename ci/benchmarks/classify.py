"""The classifier, against `rte_acl_classify` with the best of its algorithms."""

import statistics
import sys
from pathlib import Path
from typing import NamedTuple

from .harness import CPUS, SCRATCH, build, compare, has_hugepages, output_of
from .peers import compiled
from .rule_sets import MIXES, write_rule_set

RULES = 10_000
MAX_MEMORY_RATIO = 1.5


class Run(NamedTuple):
    rate: float
    build_seconds: float
    bytes: float


def run(command: list[str], files: list[Path], digests: set[str]) -> Run:
    """The program's fastest method."""
    lines = [line.split() for line in output_of("taskset", "-c", str(CPUS[-1]), *command, *files).splitlines()]
    digests.update(line[-1] for line in lines)
    return max(Run(*map(float, line[1:-1])) for line in lines)


def report(name: str, owner: str, runs: list[Run]) -> Run:
    median = Run(*map(statistics.median, zip(*runs)))
    print(f"{name:15} {median.rate:8.2f} M/s, built in {median.build_seconds * 1e3:.0f} ms, {median.bytes / 2**20:.1f} MiB  {owner}", flush=True)
    return median


def classify(peers: list[str], rounds: int) -> bool:
    ours = [build("bench", "--no-run", "-p", "pollmode-lookup", "--bench", "classify")["classify"]]
    memory = ["--in-memory"] if has_hugepages() else ["--no-huge", "--no-shconf", "-m", "1024"]
    eal = ["--no-pci", *memory, "-l", str(CPUS[-1]), "--force-max-simd-bitwidth=512", "--log-level=error", "--"]
    commands = {"pollmode": ours} | {peer: [compiled(peer, "classify", static=True), *eal] for peer in peers}
    return all([of_mix(mix, commands, rounds) for mix in MIXES])  # noqa: C419 - a miss must not hide the other figures


def of_mix(mix: str, commands: dict[str, list[str]], rounds: int) -> bool:
    name = "classify" if mix == "acl" else f"classify-{mix}"
    files, tenfold_files = (write_rule_set(SCRATCH, mix, count) for count in (RULES, 10 * RULES))
    runs: dict[str, list[Run]] = {owner: [] for owner in commands}
    tenfold_runs = []
    digests: set[str] = set()
    for _ in range(rounds):
        for owner, command in commands.items():
            runs[owner].append(run(command, files, digests))
        tenfold_runs.append(run(commands["pollmode"], tenfold_files, set()))
    if len(digests) != 1:
        sys.exit(f"the answers differ between methods: {digests}")

    rates = {owner: [each.rate for each in runs[owner]] for owner in runs}
    is_fast = compare(name, 1, 1.5, rates.pop("pollmode"), rates)
    own, *others = (report(name, owner, runs[owner]) for owner in runs)
    tenfold = report(name, "pollmode, with ten times the rules", tenfold_runs)
    is_small = own.bytes <= MAX_MEMORY_RATIO * min(other.bytes for other in others)
    growth = [own.rate / tenfold.rate, tenfold.build_seconds / own.build_seconds, tenfold.bytes / own.bytes]
    scales = round(max(growth), 1) <= 10
    print(f"{name:15} memory must be within {MAX_MEMORY_RATIO}x DPDK's: {'met' if is_small else 'MISSED'}")
    print(f"{name:15} ten times the rules take {growth[0]:.1f}x the time to look up, {growth[1]:.1f}x to build and {growth[2]:.1f}x the memory"
          f"  must be within 10x: {'met' if scales else 'MISSED'}", flush=True)
    return is_fast and is_small and scales
