"""The cost of one of our drivers beside DPDK's, on the same model of a card."""

import itertools
import re
import signal
import statistics
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass

from .harness import CPUS, has_hugepages, running, summary

# With so many frames at a time, a driver spends almost all its busy time as it would if it never waited.
BATCH = 256


@dataclass(frozen=True)
class Driver:
    program: str
    # The EAL's flags: the device, and then any that tune it.
    eal: tuple[str, ...]
    flags: tuple[str, ...] = ()

    def __str__(self) -> str:
        return " ".join([self.program, *self.eal[0].split(",")[2:], *self.eal[1:], *self.flags])


@dataclass(frozen=True)
class Card:
    name: str
    must: float
    goal: float
    # The command that runs a program on the model, which makes so many frames at a time.
    model: Callable[[int], list[str]]
    # What the model prints when a driver has done wrong.
    complaint: str
    settings_of: Callable[[str], list[Driver]]


def can_measure(card: Card) -> bool:
    # Ordinary pages slow only DPDK, which would flatter us.
    if len(CPUS) < 2 or not has_hugepages():
        print(f"{card.name:15} not measured: it needs root, two CPUs and 512 MiB of free hugepages")
        return False
    return True


def forward(prefix: list[str], card: Card, driver: Driver, mode: str, batch: int) -> str:
    """What the program and the model print, after a second of forwarding."""
    eal = ["--in-memory", f"--lcores=0@{CPUS[0]},1@{CPUS[-1]}", *driver.eal]
    flags = ["--no-flush-rx", "--stats-period=1", "--record-core-cycles", "--total-num-mbufs=16384"]
    flags += ["--rxd=1024", "--txd=1024", f"--forward-mode={mode}", *driver.flags]
    command = [*prefix, *card.model(batch), "stdbuf", "-oL", driver.program, *eal, "--", *flags]
    text = ""
    with running(command, stdout=subprocess.PIPE) as process:
        for line in process.stdout:
            text += line
            if "Rx-pps" in line and text.count("Rx-pps") == 2:
                process.send_signal(signal.SIGINT)
    if "cycles/packet" not in text or re.search(card.complaint, text, re.MULTILINE):
        sys.exit(f"no figure from: {' '.join(command)}\n{text[-3000:]}")
    return text


def last(pattern: str, text: str) -> float:
    return float(re.findall(pattern, text)[-1])


def cycles(prefix: list[str], card: Card, driver: Driver, mode: str) -> float:
    text = forward(prefix, card, driver, mode, BATCH)
    if last(r"TX-packets: (\d+)", text) < 0.99 * last(r"RX-packets: (\d+)", text):
        sys.exit(f"{driver} dropped what it should have sent:\n{text[-3000:]}")
    return last(r"cycles/packet=([\d.]+)", text)


def best_of(prefix: list[str], card: Card, peer: str, mode: str) -> Driver:
    trials = [(cycles(prefix, card, driver, mode), driver) for _ in range(3) for driver in card.settings_of(peer)]
    return min(trials, key=lambda trial: trial[0])[1]


def compare(prefix: list[str], card: Card, ours: Driver, peers: list[str], rounds: int) -> bool:
    met = True
    for mode in ["io", "macswap"]:
        best = [best_of(prefix, card, peer, mode) for peer in peers]
        # The host moves the CPUs every few seconds, and with them the cost of each cache miss. So there are many short runs.
        runs: dict[Driver, list[float]] = {driver: [] for driver in [ours, *best]}
        for _, (driver, figures) in itertools.product(range(3 * rounds), runs.items()):
            figures.append(cycles(prefix, card, driver, mode))
        medians = {driver: statistics.median(figures) for driver, figures in runs.items()}
        for driver in best:
            ratios = [theirs / own for own, theirs in zip(runs[ours], runs[driver], strict=True)]
            verdict = ""
            if driver == min(best, key=medians.__getitem__):
                ratio = statistics.median(ratios)
                met &= ratio >= card.must
                outcome = "goal met" if ratio >= card.goal else "met" if ratio >= card.must else "MISSED"
                verdict = f"must {card.must}x, goal {card.goal}x: {outcome}"
            print(
                f"{card.name + ' ' + mode:17} {summary(runs[ours], 1)} against {summary(runs[driver], 1)} busy cycles a packet "
                f"(driver cost, not a NIC's rate): {summary(ratios)}x  {driver}  {verdict}",
                flush=True,
            )
    return met
