"""The example programs."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from .deployments import deployed_rate
from .forwarding import Case, NULL_PORTS, rate
from .harness import program, compare, running


def example_rate(pollmode, *command):
    """Millions of packets a second that an example sends."""
    with tempfile.TemporaryDirectory() as folder:
        inside = ["env", f"POLLMODE_RUNTIME_DIR={folder}"]
        with running([*inside, *command], stdout=subprocess.DEVNULL) as process:
            while not list(Path(folder).glob("*.sock")):
                if process.poll() is not None:
                    sys.exit(f"{' '.join(command)} has ended")
                time.sleep(0.01)
            return deployed_rate([*inside, pollmode])


def closures(pollmode, testpmd, rounds):
    """macswap as a user's closure, against the built-in mode."""
    forwarder, ours, theirs = program("pollmode-examples", "forwarder"), [], []
    case = Case(0, 0, [(NULL_PORTS, ["--forward-mode=macswap"])], "Tx-pps")
    runs = [
        lambda: ours.append(example_rate(pollmode, forwarder, "net_null0", "net_null1", "macswap")),
        lambda: theirs.append(rate(testpmd, case, 256, [])),
    ]
    for nth in range(3 * rounds):
        for run in runs[::(-1) ** nth]:
            run()
    return compare("closure", 0.95, 1, ours, {"--forward-mode=macswap": theirs})
