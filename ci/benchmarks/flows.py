"""The flow table, against rte_hash."""

import statistics
import sys
from typing import NamedTuple

from .harness import CPUS, build, compare, has_hugepages, output_of
from .peers import compiled

FLOWS = 1_000_000


class Run(NamedTuple):
    rate: float
    digest: str
    memory: int
    filling: float


def run(*command: object) -> Run:
    rate, digest, memory, filling = output_of("taskset", "-c", str(CPUS[-1]), *map(str, command)).split()[-4:]
    return Run(float(rate), digest, int(memory), float(filling))


def at_most(what: str, ours: float, theirs: float, unit: str, limit: float) -> bool:
    met = ours <= limit * theirs
    verdict = f"at most {limit}x: {'met' if met else 'MISSED'}"
    print(f"{what:15} {ours:8.2f} against {theirs:7.2f} {unit:3} {ours / theirs:6.2f}x  {verdict}", flush=True)
    return met


def flows(peers: list[str], rounds: int) -> bool:
    met = [with_keys("flows", 40, peers, rounds), with_keys("flows-ipv4", 16, peers, rounds)]
    return all(met)


def with_keys(case: str, key_bytes: int, peers: list[str], rounds: int) -> bool:
    program = build("bench", "--no-run", "-p", "pollmode-lookup", "--bench", "flows")["flows"]
    pages = ["--in-memory"] if has_hugepages() else ["--no-huge", "--no-shconf", "-m", "512"]
    eal = ["--no-pci", *pages, "--no-telemetry", "--log-level=error", "-l", CPUS[-1]]
    # rte_hash is smallest when it is just large enough, and may be faster with twice the buckets.
    tables = {
        f"{peer}, {entries} entries": [compiled(peer, "flows", static=True), *eal, "--", FLOWS, key_bytes, entries]
        for peer in peers
        for entries in (FLOWS, 2 * FLOWS)
    }
    ours, tenth = [], []
    theirs: dict[str, list[Run]] = {name: [] for name in tables}
    for _ in range(rounds):
        tenth.append(run(program, FLOWS // 10, key_bytes))
        ours.append(run(program, FLOWS, key_bytes))
        for name, command in tables.items():
            theirs[name].append(run(*command))
    digests = {each.digest for runs in (ours, *theirs.values()) for each in runs}
    if len(digests) != 1:
        sys.exit(f"the tables gave different values: {digests}")

    rates = {name: [each.rate for each in runs] for name, runs in theirs.items()}
    least = min(runs[0].memory for runs in theirs.values())
    large, small = (1e3 * statistics.median(each.filling for each in runs) for runs in (ours, tenth))
    return all([
        compare(case, 1.2, 2, [each.rate for each in ours], rates),
        at_most("  memory", ours[0].memory / 1e6, least / 1e6, "MB", 1.5),
        at_most("  10x, memory", ours[0].memory / 1e6, tenth[0].memory / 1e6, "MB", 10),
        at_most("  10x, filling", large, small, "ms", 10),
    ])
