"""The cost of the ConnectX driver beside DPDK's mlx5 driver, on the same model of a card."""

import functools
import itertools
import re
import subprocess

from .driver_cost import Card, Driver, can_measure, compare, forward, last
from .harness import CPUS, ROOT, build, output_of, veth_pair

# With one burst at a time, the model sees every doorbell.
BURST = 32
# DPDK finds the card as a sub-function, on the only bus that it sees.
SUB_FUNCTION = (
    "mount -t tmpfs none /sys/bus && device=/sys/bus/auxiliary/devices/mlx5_core.sf.0 && "
    'mkdir -p $device/infiniband/soft0 $device/net/rx && echo 0 >$device/numa_node && exec "$@"'
)


@functools.cache
def settings_of(peer: str) -> list[Driver]:
    eal = ["-v", "--no-pci", "--no-huge", "--no-shconf", "--no-telemetry"]
    version = re.findall(r"DPDK (\d+\.\d+)", output_of(peer, *eal, "--", "--help", stderr=subprocess.STDOUT))[0]
    # From 25.07 on it needs DevX, unless each send queue has memory of its own.
    card = "--allow=auxiliary:mlx5_core.sf.0,dv_flow_en=0" + ",txq_mem_algn=0" * (version >= "25.07")
    choices = itertools.product(["", ",rxq_cqe_comp_en=0"], [250, 512])
    return [Driver(peer, (card + arguments, "--no-pci"), (f"--mbcache={size}",)) for arguments, size in choices]


def model(batch: int) -> list[str]:
    commands = ["connectx-6dx", "no-devx", "report", f"generate 0 {CPUS[0]} {batch}"]
    options = ["--model", "mlx5", "--wire", "rx", *(word for command in commands for word in ["--do", command])]
    return ["sh", "-c", SUB_FUNCTION, "sh", str(ROOT / "ci/softnic/run"), *options, "--"]


# DPDK leaves its device open at exit.
CARD = Card("connectx", 1.4, 2, model, r"^softnic: (?!\d+ objects)", settings_of)


def bus_use(prefix: list[str], driver: Driver) -> str:
    """What the card reads and writes for each forwarded packet, besides the packet."""
    text = forward(prefix, CARD, driver, "io", BURST)
    frames, requests, completions, doorbells = (
        last(rf"seen: {name} (\d+)", text) for name in ["sent frame", "send request bytes", "completion bytes", "doorbell"]
    )
    return (
        f"{requests / frames:.1f} bytes of send requests, {completions / frames:.1f} of completions "
        f"and {doorbells / frames:.4f} doorbells a packet"
    )


def connectx(peers: list[str], rounds: int) -> bool:
    if not can_measure(CARD):
        return False
    built = build("build", "--release", "-p", "pollmode-cli", "--bin", "pollmode-testpmd", "--features", "verbs")
    ours = Driver(built["pollmode-testpmd"], ("--vdev=net_verbs0,dev=soft0", "--no-pci"))
    with veth_pair() as prefix:
        met = compare(prefix, CARD, ours, peers, rounds)
        # All with compression, which is each one's default.
        for driver in [ours, *(settings_of(peer)[0] for peer in peers)]:
            print(f"{'connectx':17} {bus_use(prefix, driver)}  {driver}", flush=True)
    return met
