"""What flow rules cost."""

import random
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from .captures import write_flows, write_udp
from .forwarding import Case, NULL_PORTS, rate
from .harness import summary


def loading_time(pollmode, rules, count):
    """Seconds from `load` to its end, while the port forwards."""
    command = [pollmode, *NULL_PORTS, "--", "-i", "-a"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        next(line for line in process.stdout if "nb forwarding cores" in line)
        start, created = time.perf_counter(), 0
        print(f"load {rules}", file=process.stdin, flush=True)
        for line in process.stdout:
            created += line.endswith(" created\n")
            if line.startswith("Read CLI commands"):
                break
        seconds = time.perf_counter() - start
        process.communicate()
    return seconds if created == count else float("inf")


def write_masks(folder, count):
    """Writes `count` rules with prefixes of 8 to 32 bits for each address and 0 to 16 for a port, and frames that hit them all at random."""
    dice = random.Random(count)
    flows = [(dice.randbytes(4), dice.randbytes(4), dice.randrange(1, 65536), dice.randrange(1, 65536)) for _ in range(count)]
    masks = [(dice.randint(8, 32), dice.randint(8, 32), dice.randint(0, 16)) for _ in flows]
    with open(folder / "masks.rules", "w") as rules:
        for (*addresses, _, port), lengths in zip(flows, masks):
            values = [*(".".join(map(str, address)) for address in addresses), port]
            fields = [f"{name} spec {value} {name} prefix {length}" for name, value, length in zip(["src", "dst", "dst"], values, lengths)]
            rules.write("flow create 0 ingress pattern eth / ipv4 {} {} / udp {} / end actions count / queue index 0 / end\n".format(*fields))
    write_udp(folder / "masks.pcap", dice.choices(flows, k=200_000))
    return len(set(masks))


def flow_rules(pollmode, rounds):
    """A capture that is replayed into a null port through no rules, 10, 10,000, and 10,000 with many masks."""
    with tempfile.TemporaryDirectory() as folder:
        folder = Path(folder)
        for count in (10, 10_000, 100_000):
            write_flows(folder, count)
        masks, masked = write_masks(folder, 10_000), []

        def through(count, *flags):
            devices = [f"--vdev=net_pcap0,rx_pcap={folder}/{count}.pcap,infinite_rx=1", "--vdev=net_null1,no-rx=1"]
            return rate(pollmode, Case(0, 0, [(devices, flags)]), 250, [])

        rates = {count: [] for count in (0, 10, 10_000)}
        for _ in range(rounds):
            rates[0].append(through(10))
            for count in (10, 10_000):
                rates[count].append(through(count, f"--cmdline-file-noecho={folder}/{count}.rules"))
            masked.append(through("masks", f"--cmdline-file-noecho={folder}/masks.rules"))
        times = {count: [loading_time(pollmode, folder / f"{count}.rules", count) for _ in range(rounds)] for count in (10_000, 100_000)}

    ratios = [many / few for many, few in zip(rates[10_000], rates[10])]
    is_fast, loads_fast = statistics.median(ratios) >= 1 / 3, statistics.median(times[10_000]) < 1
    medians = ", ".join(f"{statistics.median(each):.1f} M/s with {count}" for count, each in rates.items())
    print(f"{'rules':15} {medians}: {statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
          f"  must be a third: {'met' if is_fast else 'MISSED'}")
    ratios = [many / one for many, one in zip(masked, rates[10_000])]
    ignores_masks = statistics.median(ratios) >= 1 / 3
    print(f"{'rules':15} {statistics.median(masked):.1f} M/s with 10000 of {masks} masks: {summary(ratios)} times the rate with one mask"
          f"  must be a third: {'met' if ignores_masks else 'MISSED'}")
    for count, each in times.items():
        verdict = f"  must be under 1: {'met' if loads_fast else 'MISSED'}" if count == 10_000 else ""
        print(f"{'rules':15} {count} load in {statistics.median(each):.2f} s ({min(each):.2f} to {max(each):.2f}){verdict}")
    return is_fast and ignores_masks and loads_fast
