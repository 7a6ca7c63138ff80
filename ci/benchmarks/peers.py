"""Our own small programs around DPDK's libraries."""

import functools
import os
import sys
from pathlib import Path

from .harness import ROOT, SCRATCH, output_of


@functools.cache
def compiled(peer: str, name: str, static: bool = False) -> str:
    """Compiles ci/peers/`name`.c for this CPU, against the DPDK that `peer` was installed or built with.

    A `static` program has the libraries that it calls, and no driver but the default mempool's. A shared EAL loads every driver as it starts.
    """
    prefix = Path(peer).resolve().parent.parent
    found = [*prefix.glob("lib*/**/pkgconfig/libdpdk.pc"), *prefix.glob("meson-uninstalled/libdpdk*.pc")]
    if not found:
        sys.exit(f"no libdpdk.pc under {prefix}; install that DPDK's development files")
    environment = os.environ | {"PKG_CONFIG_PATH": str(found[0].parent)}
    flags = output_of("pkg-config", "--cflags", "--libs", "libdpdk", env=environment).split()
    if static:
        archives = [f"-l:lib{flag[2:]}.a" for flag in flags if flag.startswith("-lrte_")]
        needed = output_of("pkg-config", "--static", "--libs-only-l", "libdpdk", env=environment).split()
        system = [flag for flag in needed if flag in ("-lm", "-lnuma", "-lbsd", "-larchive", "-ljansson", "-lfdt")]
        flags = [flag for flag in flags if not flag.startswith("-lrte_")]
        flags += ["-Wl,--whole-archive,-l:librte_mempool_ring.a,--no-whole-archive", "-Wl,--start-group", *archives, "-Wl,--end-group", *system]
    search = [f"-Wl,--disable-new-dtags,-rpath,{flag[2:]}" for flag in flags if flag.startswith("-L")]
    source, output = ROOT / f"ci/peers/{name}.c", SCRATCH / f"{name}-{hash(peer):x}"
    strict = ["-Wall", "-Wextra", "-Werror"]
    output_of("cc", "-O3", *strict, "-DALLOW_EXPERIMENTAL_API", source, "-o", output, *flags, *search, "-march=native")
    return str(output)
