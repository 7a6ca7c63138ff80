"""`pollmode gen`: its rate and its pacing."""

import os
import re
import statistics
import subprocess
import tempfile

from .forwarding import CACHE_SIZES, loop, rate
from .harness import CPUS, compare, output_of, running, veth_pair


def generated(pollmode, *flags, prefix=()):
    """Millions of frames a second, as `pollmode gen` reports them."""
    text = output_of(*prefix, pollmode, "gen", f"--cpus={CPUS[-1]}", *flags, stderr=subprocess.DEVNULL)
    frames, seconds = re.search(r"Sent (\d+) frames.* in ([\d.]+) s", text).groups()
    return int(frames) / float(seconds) / 1e6


def generator(pollmode, peers, rounds):
    """1024 flows of 64-byte frames, FCS included, into a null port."""
    null = "net_null0,no-rx=1"
    case = loop(1.5, 1.5, [f"--vdev={null}"], "flowgen", "--flowgen-flows=1024", "--txpkts=64", counter="Tx-pps")
    sizes = {peer: max((rate(peer, case, size, []), size) for size in CACHE_SIZES)[1] for peer in peers}
    ours, theirs = [], {}
    for _ in range(rounds):
        ours.append(generated(pollmode, f"--tx={null}", "--rate=max", "--flows=1024", "--size=64", "--duration=2s"))
        for peer, size in sizes.items():
            theirs.setdefault(f"{peer} --mbcache={size}", []).append(rate(peer, case, size, []))
    return compare("gen", case.must, case.goal, ours, theirs)


def pacing(pollmode, rounds):
    """100 kpps over a veth, timed by the kernel's stamps on the frames that arrive."""
    if os.geteuid() != 0:
        print(f"{'pacing':15} not measured: it needs root")
        return False
    count, errors = 200_000, []
    for _ in range(rounds):
        with veth_pair() as inside, tempfile.TemporaryDirectory() as folder:
            capture = f"{folder}/arrived.pcap"
            listener = [*inside, "taskset", "-c", str(CPUS[0]), "dumpcap", "-q", "-P", "-B64", "-irx", f"-c{count}", "-w", capture]
            with running(listener, stdout=subprocess.PIPE) as dumpcap:
                next(line for line in dumpcap.stdout if line.startswith("File:"))
                generated(pollmode, "--tx=net_af_packet0,iface=tx", "--rate=100kpps", f"--count={count}", prefix=inside)
                dumpcap.wait()
            frames, seconds = output_of("capinfos", "-TrMcu", capture).split()[1:]
        errors.append(abs((count - 1) / float(seconds) / 1e3 - 100) if int(frames) == count else float("inf"))
    error = statistics.median(errors)
    print(f"{'pacing':15} 100 kpps is off by {error:.4f}% ({min(errors):.4f} to {max(errors):.4f})"
          f"  must be within 1%: {'met' if error < 1 else 'MISSED'}")
    return error < 1
