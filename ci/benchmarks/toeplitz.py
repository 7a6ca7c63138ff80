"""The RSS hash, against DPDK's."""

import sys

from .harness import CPUS, build, compare, output_of
from .peers import compiled


def toeplitz(peers, rounds):
    programs = {"pollmode": build("bench", "--no-run", "-p", "pollmode-rss", "--bench", "toeplitz")["toeplitz"]}
    rates, digests = {}, set()
    programs |= {peer: compiled(peer, "toeplitz") for peer in peers}
    for _ in range(rounds):
        for owner, program in programs.items():
            for line in output_of("taskset", "-c", str(CPUS[-1]), program).splitlines():
                method, value, digest = line.split()
                rates.setdefault(method, {}).setdefault(owner, []).append(float(value))
                digests.add(digest)
    if len(digests) != 1:
        sys.exit(f"the hashes differ between methods: {digests}")

    # Without GFNI pollmode multiplies if it can. That pairing is measured on every CPU.
    plain = rates.get("Clmul", rates["Table"])["pollmode"]
    met = compare("toeplitz-plain", 8, 15, plain, rates["rte_softrss_be"])
    if "Gfni" in rates:
        met &= compare("toeplitz-gfni", 1, 1.5, rates["Gfni"]["pollmode"], rates["rte_thash_gfni_bulk"])
    return met
