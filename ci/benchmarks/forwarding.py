"""The same testpmd command line on pollmode and on DPDK."""

import contextlib
import functools
import os
import random
import re
import statistics
import subprocess
import sys
from dataclasses import dataclass

from .captures import write_udp
from .harness import CPUS, SCRATCH, VHOST_SOCKET, compare, has_hugepages, running, summary, veth_pair

CACHE_SIZES = [64, 250, 512]
NULL_PORTS = ["--vdev=net_null0", "--vdev=net_null1"]
RING_PORTS = ["--vdev=net_ring0", "--vdev=net_ring1"]


@dataclass
class Case:
    must: float
    goal: float
    # The devices and the application's flags of each process. The last one's rate counts.
    ends: list
    counter: str = "Rx-pps"
    needs_veth: bool = False
    # The end that must be running before the other starts.
    first: int = 0
    # Of each process.
    workers: int = 1
    buffers: int = 16384
    # The ports that are displayed, if not one for each device.
    ports: int = 0


def loop(must, goal, devices, mode, *flags, counter="Rx-pps", **more):
    return Case(must, goal, [(devices, [f"--forward-mode={mode}", *flags])], counter, **more)


def replaying(capture):
    return [f"--vdev=net_pcap0,rx_pcap={SCRATCH}/{capture},infinite_rx=1", "--vdev=net_null1,no-rx=1"]


def over_veth(must, goal, device):
    ends = [([device.format("tx")], ["--forward-mode=txonly"]), ([device.format("rx")], ["--forward-mode=rxonly"])]
    return Case(must, goal, ends, needs_veth=True)


def over_memif(must, goal, size, sender="client", receiver="server"):
    device = f"--vdev=net_memif0,socket=pollmode-bench-{os.getpid()},role="
    ends = [([device + sender], ["--forward-mode=txonly", f"--txpkts={size}"]), ([device + receiver], ["--forward-mode=rxonly"])]
    return Case(must, goal, ends, first=[sender, receiver].index("server"))


def over_vhost(must, goal, size, packed, to_front_end=False):
    # DPDK would otherwise have a file for each hugepage, and vhost-user takes eight.
    front = [f"--vdev=net_virtio_user0,path={VHOST_SOCKET},packed_vq={int(packed)}", "--single-file-segments"]
    back = [f"--vdev=net_vhost0,iface={VHOST_SOCKET}"]
    sender, receiver = (back, front) if to_front_end else (front, back)
    ends = [(sender, ["--forward-mode=txonly", f"--txpkts={size}"]), (receiver, ["--forward-mode=rxonly"])]
    return Case(must, goal, ends, first=0 if to_front_end else 1)


def bonded(mode, *, loops=False):
    """A capture into a bond, or a bond that sends back what it receives. DPDK's bond starts on no other virtual members than null ones."""
    members = [f"--vdev=net_null{nth}{'' if loops else ',no-rx=1'}" for nth in range(2)]
    bond = f"--vdev=net_bonding0,mode={mode},member=net_null0,member=net_null1"
    if loops:
        return loop(1, 1.5, [*members, bond], "io", "--portmask=4", ports=1)
    return loop(1, 1.5, [*members, bond, f"--vdev=net_pcap0,rx_pcap={SCRATCH}/flows.pcap,infinite_rx=1"], "io", "--portmask=c", ports=2)


CASES = {
    "null-io": loop(2.5, 4, NULL_PORTS, "io"),
    "null-macswap": loop(2, 3, NULL_PORTS, "macswap"),
    "txonly": loop(1.5, 3, NULL_PORTS, "txonly", counter="Tx-pps"),
    "ring-macswap": loop(1.2, 2, RING_PORTS, "macswap", "--tx-first"),
    "ring-5tswap": loop(1.2, 2, RING_PORTS, "5tswap", "--tx-first"),
    "af_packet": over_veth(1.1, 1.5, "--vdev=net_af_packet0,iface={},framesz=2048,framecnt=512"),
    "af_xdp": over_veth(1.1, 1.5, "--vdev=net_af_xdp0,iface={}"),
    "memif": over_memif(1.5, 2, 64),
    "memif-1500": over_memif(1.1, 1.5, 1500),
    "memif-back": over_memif(1.5, 2, 64, "server", "client"),
    "memif-back-1500": over_memif(1.1, 1.5, 1500, "server", "client"),
    "vhost-split": over_vhost(1.3, 2, 64, False),
    "vhost-packed": over_vhost(1.3, 2, 64, True),
    "vhost-split-1500": over_vhost(0, 2, 1500, False),
    "vhost-packed-1500": over_vhost(0, 2, 1500, True),
    "vhost-split-back": over_vhost(0, 2, 64, False, to_front_end=True),
    "vhost-packed-back": over_vhost(0, 2, 64, True, to_front_end=True),
    "two-workers": loop(0, 0, NULL_PORTS, "macswap", workers=2),
    "replay": loop(1.5, 3, replaying("replay.pcap"), "io"),
    "imix": loop(1.3, 2, replaying("imix.pcap"), "macswap"),
    "bond-backup": bonded(1, loops=True),
    "bond-round-robin": bonded(0, loops=True),
    "bond-balance": bonded("2,xmit_policy=l34"),
    "bond-broadcast": bonded(3, loops=True),
    # Half a million packets go round in 512 rings, so each has left every cache before its next turn.
    "large-pool": loop(1.3, 2, [f"--vdev=net_ring{nth}" for nth in range(32)], "macswap", "--rxq=16", "--txq=16",
                       f"--cmdline-file={SCRATCH}/fill", buffers=540_000),
}


def write_inputs():
    """Frames of 64 bytes; the simple IMIX, of 7, 4 and 1 frames, in no order; and the command that nearly fills every ring."""
    # DPDK keeps each frame in an mbuf, so this many suit its pool and its caches.
    write_udp(SCRATCH / "replay.pcap", [(bytes([192, 0, 2, 1]), bytes([192, 0, 2, 2]), 1024 + nth, 9) for nth in range(4096)])
    dice = random.Random(2)
    write_udp(SCRATCH / "flows.pcap", [(dice.randbytes(4), dice.randbytes(4), dice.randrange(65536), dice.randrange(65536)) for _ in range(4096)])
    lengths = [60] * 700 + [590] * 400 + [1514] * 100
    random.Random(1).shuffle(lengths)
    write_udp(SCRATCH / "imix.pcap", [(bytes([192, 0, 2, 1]), bytes([192, 0, 2, 2]), 9, 9)] * len(lengths), lengths)
    (SCRATCH / "fill").write_text("start tx_first 30\n")


@functools.cache
def word_for_member(program):
    """DPDK's bond took `slave` until 23.11."""
    shown = subprocess.run([program, "-v", "--no-pci", "--no-huge", "--no-shconf", "--", "--help"], capture_output=True, text=True, check=False)
    version = re.search(r"DPDK (\d+)\.(\d+)", shown.stdout + shown.stderr)
    return "slave=" if version and (int(version[1]), int(version[2])) < (23, 11) else "member="


def rate(program, case, cache_size, prefix):
    """Millions of packets a second, over all ports, in the run's second second. `program` may be one for each end."""
    programs = program if isinstance(program, tuple) else (program,) * len(case.ends)
    memory = ["--in-memory"] if has_hugepages(case.buffers) else ["--no-huge", "-m", str(512 + case.buffers // 400), "--no-shconf"]
    commands = []
    for index, (devices, flags) in enumerate(case.ends):
        devices = [device.replace("member=", word_for_member(programs[index])) if "member=" in device else device for device in devices]
        worker = CPUS[-1 - index]
        main = CPUS[0] if len(case.ends) == 1 else worker
        more = "".join(f",{1 + nth}@{CPUS[-1 - nth]}" for nth in range(1, case.workers))
        eal = ["--no-pci", *memory, f"--file-prefix=bench{index}", f"--lcores=0@{main},1@{worker}{more}", *devices]
        common = ["--no-flush-rx", "--stats-period=1", f"--total-num-mbufs={case.buffers}", f"--nb-cores={case.workers}", f"--mbcache={cache_size}"]
        commands.append([*prefix, "stdbuf", "-oL", programs[index], *eal, "--", *common, *flags])

    with contextlib.ExitStack() as stack:
        # DPDK will not listen where a back end that died has left its socket.
        stack.callback(VHOST_SOCKET.unlink, missing_ok=True)
        processes = {}
        for index in sorted(range(len(commands)), key=lambda index: index != case.first):
            processes[index] = stack.enter_context(running(commands[index], stdout=subprocess.PIPE))
            if len(processes) < len(commands):
                next((line for line in processes[index].stdout if "packet forwarding" in line), None)
        measured, ports, seen, rates = processes[len(commands) - 1], case.ports or len(case.ends[-1][0]), [], []
        # The first display has no rate, and the second includes start-up, as may one more if the sender starts later.
        displays = 3 + (case.first > 0)
        for line in measured.stdout:
            seen.append(line)
            rates += [int(value) for value in re.findall(rf"{case.counter}:\s+(\d+)", line)]
            if len(rates) == displays * ports and sum(rates[-ports:]) > 0:
                return sum(rates[-ports:]) / 1e6
    sys.exit(f"no rate from: {' '.join(commands[-1])}\n{''.join(seen[-20:])}")


def forwarding(name, pollmode, peers, rounds):
    case = CASES[name]
    write_inputs()
    if len(CPUS) < len(case.ends) * case.workers or (case.needs_veth and os.geteuid() != 0):
        print(f"{name:15} not measured: it needs {'root and ' * case.needs_veth}two CPUs")
        return False
    with veth_pair() if case.needs_veth else contextlib.nullcontext([]) as prefix:
        trials = {peer: max((rate(peer, case, size, prefix), size) for size in CACHE_SIZES) for peer in peers}
        # pollmode gets the command line that suits the fastest peer best.
        sizes = {pollmode: max(trials.values())[1]} | {peer: size for peer, (_, size) in trials.items()}
        if len(case.ends) == 2:
            best = max(trials, key=trials.get)
            sizes |= {(pollmode, best): sizes[best], (best, pollmode): sizes[best]}
        rates = {program: [] for program in sizes}
        for _ in range(rounds):
            for program, size in sizes.items():
                rates[program].append(rate(program, case, size, prefix))
    theirs = {f"{peer} --mbcache={sizes[peer]}": rates[peer] for peer in peers}
    met = compare(name, case.must, case.goal, rates[pollmode], theirs)
    for sender, receiver in (pair for pair in rates if isinstance(pair, tuple)):
        ratios = [mixed / alike for mixed, alike in zip(rates[sender, receiver], rates[best])]
        way = f"pollmode to {best}" if sender == pollmode else f"{best} to pollmode"
        print(f"{name:15} {statistics.median(rates[sender, receiver]):8.2f} M/s from {way}: {summary(ratios)} times that peer alone", flush=True)
    return met


def scaling(pollmode, peers, rounds):
    """What a second worker adds to `null-macswap`, where each then has a direction of its own."""
    if len(CPUS) < 2:
        print(f"{'scaling':15} not measured: it needs two CPUs")
        return False
    gains = {program: [] for program in [pollmode, *peers]}
    for _ in range(rounds):
        for program, each in gains.items():
            each.append(rate(program, CASES["two-workers"], 250, []) / rate(program, CASES["null-macswap"], 250, []))
    for program, each in gains.items():
        print(f"{'scaling':15} {summary(each)} times one worker  {program}", flush=True)
    return True
