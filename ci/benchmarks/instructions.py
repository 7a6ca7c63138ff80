"""Instructions for each packet, counted by callgrind."""

import contextlib
import functools
import os
import re
import subprocess
import tempfile
from dataclasses import dataclass

from .captures import write_flows
from .forwarding import CASES
from .harness import CPUS, ROOT, SCRATCH, build, output_of, summary, veth_pair

ALLOWED_RISE = 1.05
# Below this the wrong code was counted, or there is a gain to record.
SUSPICIOUS_FALL = 0.7


@dataclass
class DriverCase:
    # The options of the software device, if it needs one.
    model: str
    # The receiver, then the sender.
    devices: list
    limit: int = 0
    # Only direct rings, which call no provider.
    has_cycles: bool = False
    # What runs a command where the devices are, if that is not the software RDMA device.
    launcher: tuple = ()


def cabled(arguments):
    return [f"net_verbs{nth},dev=soft{nth}{arguments}" for nth in range(2)]


def linked(transport):
    return [f"net_rdma_link_{role},dev=soft0,transport={transport},{role}=127.0.0.1:7471,secret=bench" for role in ["listen", "connect"]]


DRIVER_CASES = {
    "verbs": DriverCase("--model mlx5", cabled(",datapath=verbs"), limit=40),
    "direct": DriverCase("--model mlx5", cabled(""), limit=25, has_cycles=True),
    "direct-cx5": DriverCase("--model mlx5 --do connectx-5", cabled(""), limit=25, has_cycles=True),
    "rc": DriverCase("--model mlx5", linked("rc")),
    "ud": DriverCase("--model mlx5", linked("ud")),
    "srd": DriverCase("--model efa", linked("srd")),
}


OTHER_CASES = {
    "memif": DriverCase("", ["net_memif0,socket=cost,role=server", "net_memif1,socket=cost"]),
    "vhost": DriverCase("", [f"net_vhost0,iface={SCRATCH}/split", f"net_virtio_user0,path={SCRATCH}/split"]),
    "virtio-packed": DriverCase("", [f"net_virtio_user0,path={SCRATCH}/packed,packed_vq=1", f"net_vhost0,iface={SCRATCH}/packed"]),
    "af_packet": DriverCase("", ["net_af_packet0,iface=rx", "net_af_packet1,iface=tx"]),
    "af_xdp": DriverCase("", ["net_af_xdp0,iface=rx", "net_af_xdp1,iface=tx"]),
    "iavf": DriverCase("", [f"net_iavf{nth},dev=18:01.{nth}" for nth in range(2)], launcher=(ROOT / "ci/softvf/run", "--wire", "rx", "--wire", "tx", "--")),
}


def on_emulated_cards(name):
    cards = ["0000:00:08.0", "0000:00:0a.0"]
    bind = "".join(f"echo vfio-pci >/sys/bus/pci/devices/{card}/driver_override; echo {card} >/sys/bus/pci/devices/{card}/driver/unbind; "
                   f"echo {card} >/sys/bus/pci/drivers_probe; " for card in cards)
    # The guest can write only to its current folder.
    guest = ("env", "-C", SCRATCH, f"POLLMODE_GUEST_CARDS={name}", ROOT / "ci/guest/run", "sh", "-c", bind + 'exec "$@"', "sh")
    return DriverCase("", [f"net_{name}_{nth},dev={card}" for nth, card in enumerate(cards)], launcher=guest)


@functools.cache
def programs():
    packages = ["-p", "pollmode-cli", "--bin", "pollmode-testpmd", "-p", "pollmode-cost", "--bin", "pollmode-cost"]
    return build("build", "--release", *packages, "--features", "pollmode-cli/verbs")


@contextlib.contextmanager
def surroundings(case):
    """Yields the prefix that runs a command where the case's devices are."""
    with veth_pair() as inside:
        model = [ROOT / "ci/softnic/run", *case.model.split(), "--wire", "rx", "--wire", "tx", "--"] if case.model else []
        yield [*inside, "timeout", "900", *model, *case.launcher]


def callgrind(profile, entries):
    """Counting starts on entering each of `entries`."""
    tool = ["valgrind", "--log-file=/dev/null", "--tool=callgrind", "--fair-sched=yes", f"--callgrind-out-file={profile.name}"]
    return [*tool, *(f"--toggle-collect={entry}" for entry in entries)]


def counted(prefix, entries, *command):
    """The command's output, and callgrind's report."""
    with tempfile.NamedTemporaryFile(dir=SCRATCH) as profile:
        text = output_of(*prefix, *callgrind(profile, entries), *command, stdin=subprocess.DEVNULL)
        return text, output_of("callgrind_annotate", "--inclusive=yes", "--threshold=100", profile.name)


def count_in(report, function):
    return int(re.search(rf"([\d,]+) .*{function}", report)[1].replace(",", ""))


def own_instructions(prefix, entry, program, *arguments):
    """The command's output, and the instructions that `entry` runs in `program` itself."""
    with tempfile.NamedTemporaryFile("r") as profile:
        text = output_of(*prefix, *callgrind(profile, [entry]), "--compress-strings=no", program, *arguments, stdin=subprocess.DEVNULL)
        # The line after `calls=` has the callee's cost.
        objects = re.split(r"^ob=", re.sub(r"(?m)^calls=.*\n.*", "", profile.read()), flags=re.M)
    own = "".join(part for part in objects if part.partition("\n")[0].endswith(os.path.basename(program)))
    return text, sum(map(int, re.findall(r"^[-+*\d]\S* (\d+)", own, re.M)))


def of_driver(case):
    """Our own instructions for each packet, by side. Those of rdma-core's providers are left out."""
    command, sides = [programs()["pollmode-cost"], "1", *case.devices], ["receive", "send"]
    with surroundings(case) as prefix:
        if case.model and not case.has_cycles:
            runs = {side: own_instructions(prefix, f"*measured_{side}*", *command) for side in sides}
            return {side: count / int(text.split()[0]) for side, (text, count) in runs.items()}
        text, report = counted(prefix, ["*measured_*"], *command)
    return {side: count_in(report, f"measured_{side}") / int(text.split()[0]) for side in sides}


def of_worker(devices, flags):
    """The instructions in a worker's loop for each packet. These loops never wait, so how long they run does not matter."""
    command = [programs()["pollmode-testpmd"], "--no-huge", *devices, "--", "--duration=1s", *flags]
    text, report = counted([], ["*Lcore*poll*"], *command)
    return {"forward": count_in(report, "PROGRAM TOTALS") / max(1, int(re.findall(r"TX-packets: (\d+)", text)[-1]))}


def of_stage():
    """The same for a stage that calls `Worker::send` for each packet."""
    text, report = counted([], ["*Lcore*poll*"], programs()["pollmode-cost"], "stage")
    return {"forward": count_in(report, "PROGRAM TOTALS") / int(text)}


def driver_cost(name, rounds):
    """An RDMA driver's instructions, against its limit, and its cycles."""
    case = DRIVER_CASES[name]
    if os.geteuid() != 0:
        print(f"{name:15} not measured: it needs root")
        return False
    with surroundings(case) as prefix:
        # On one CPU, so that the completions are in its cache, and many bursts at a time, so that the code is.
        timed = [*prefix, "taskset", "-c", str(CPUS[-1]), programs()["pollmode-cost"], "16", *case.devices]
        runs = [output_of(*timed).split()[1:] for _ in range(rounds if case.has_cycles else 0)]
    met = True
    for nth, (side, each) in enumerate(of_driver(case).items()):
        is_under = not case.limit or each < case.limit
        met &= is_under
        cycles = f", {summary([float(run[nth]) for run in runs], 1)} TSC cycles" if runs else ""
        verdict = f"  must be under {case.limit}: {'met' if is_under else 'MISSED'}" if case.limit else ""
        print(f"{name:15} {side:8} {each:6.2f} instructions{cycles} a packet (driver cost, not a NIC's rate){verdict}", flush=True)
    return met


def guard():
    """Compares every hot path with its row in docs/performance.md."""
    write_flows(SCRATCH, 1000)
    replay = [f"--vdev=net_pcap0,rx_pcap={SCRATCH}/1000.pcap,infinite_rx=1", "--vdev=net_null1,no-rx=1"]
    loops = {name: CASES[name].ends[0] for name in ["null-io", "null-macswap", "txonly", "ring-macswap", "ring-5tswap"]}
    loops["replay"] = (replay, [])
    loops["software-rss"] = (replay, ["--rxq=2", "--txq=2", "--rss-udp"])
    loops["rules"] = (replay, [f"--cmdline-file-noecho={SCRATCH}/1000.rules"])
    paths = {name: functools.partial(of_worker, *end) for name, end in loops.items()} | {"send": of_stage}
    if os.geteuid() == 0 or os.environ.get("POLLMODE_NO_SKIP") == "1":
        paths |= {name: functools.partial(of_driver, case) for name, case in (OTHER_CASES | DRIVER_CASES).items()}
    else:
        print("skipped the drivers' instructions: they need root")
    return compare(paths)


def guard_in_guest():
    """The same for the cards that only QEMU has."""
    return compare({name: functools.partial(of_driver, on_emulated_cards(name)) for name in ["igb", "vmxnet3"]})


def compare(paths):
    table = (ROOT / "docs/performance.md").read_text().partition("## Instructions")[2].partition("\n## ")[0]
    committed = {name: [float(cell) for cell in re.findall(r"\| ([\d.]+) ", cells)]
                 for name, cells in re.findall(r"^\| `(\S+)` \|[^|]*(.*)", table, re.M)}
    met = True
    for name, measure in paths.items():
        figures = committed.get(name, [])
        # A busy machine adds empty polls, and nothing takes instructions away, so one low count settles it.
        for _ in range(3 if figures else 1):
            counts = measure()
            holds = len(figures) == len(counts) and all(SUSPICIOUS_FALL <= now / then <= ALLOWED_RISE for now, then in zip(counts.values(), figures))
            if holds:
                break
        met &= holds
        shown = ", ".join(f"{side} {count:.1f}" for side, count in counts.items())
        print(f"{name:15} {shown} instructions a packet, against {figures}: {'met' if holds else 'MISSED'}", flush=True)
    return met
