"""The cost of the iavf driver beside DPDK's vector path, on the same model of a virtual function."""

import itertools

from .driver_cost import Card, Driver, can_measure, compare
from .harness import CPUS, ROOT, build, veth_pair

FUNCTION = "--allow=0000:18:01.0"


def settings_of(peer: str) -> list[Driver]:
    # DPDK uses AVX-512 only if it is told to. Its testpmd turns fast freeing on by itself.
    choices = itertools.product([256, 512], [250, 512])
    return [
        Driver(peer, (FUNCTION, "--iova-mode=va", f"--force-max-simd-bitwidth={bits}"), (f"--mbcache={size}",))
        for bits, size in choices
    ]


def model(batch: int) -> list[str]:
    """It hides the real PCI bus."""
    return [str(ROOT / "ci/softvf/run"), "--wire", "rx", "--do", f"generate 0 {CPUS[0]} {batch}", "--"]


CARD = Card("iavf", 1.1, 1.5, model, r"^softvf:", settings_of)


def iavf(peers: list[str], rounds: int) -> bool:
    if not can_measure(CARD):
        return False
    built = build("build", "--release", "-p", "pollmode-cli", "--bin", "pollmode-testpmd")
    with veth_pair() as prefix:
        return compare(prefix, CARD, Driver(built["pollmode-testpmd"], (FUNCTION,)), peers, rounds)
