"""The RSS hash, against DPDK's."""

import os
import sys
import tempfile
from pathlib import Path

from .harness import CPUS, ROOT, build, compare, output_of


def build_toeplitz_peer(peer, output):
    """Compiles our harness for this CPU, against the DPDK that `peer` was installed or built with."""
    prefix = Path(peer).resolve().parent.parent
    found = [*prefix.glob("lib*/**/pkgconfig/libdpdk.pc"), *prefix.glob("meson-uninstalled/libdpdk*.pc")]
    if not found:
        sys.exit(f"no libdpdk.pc under {prefix}; install that DPDK's development files")
    environment = os.environ | {"PKG_CONFIG_PATH": str(found[0].parent)}
    flags = output_of("pkg-config", "--cflags", "--libs", "libdpdk", env=environment).split()
    search = [f"-Wl,--disable-new-dtags,-rpath,{flag[2:]}" for flag in flags if flag.startswith("-L")]
    source = ROOT / "ci/peers/toeplitz.c"
    output_of("cc", "-O3", "-DALLOW_EXPERIMENTAL_API", source, "-o", output, *flags, *search, "-march=native")
    return output


def toeplitz(peers, rounds):
    programs = {"pollmode": build("bench", "--no-run", "-p", "pollmode-rss", "--bench", "toeplitz")["toeplitz"]}
    rates, digests = {}, set()
    with tempfile.TemporaryDirectory() as folder:
        programs |= {peer: build_toeplitz_peer(peer, f"{folder}/{nth}") for nth, peer in enumerate(peers)}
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
