"""The example NAT against the example router and against itself, and reassembly against rte_ip_frag."""

import random
import sys

from .captures import write_udp
from .harness import CPUS, SCRATCH, build, compare, has_hugepages, output_of, program
from .library import example_rate
from .peers import compiled
from .routing import write_inputs

SESSIONS = 1_000_000
HOSTS = 10_000


def write_sessions() -> None:
    """Writes a frame for each session, in no order: all of them, and those of the even and of the odd hosts."""
    dice, flows = random.Random(SESSIONS), []
    for host in range(HOSTS):
        source = (0x0A01_0000 + host).to_bytes(4)
        ports = dice.sample(range(1024, 65536), SESSIONS // HOSTS)
        flows += [(source, bytes([dice.randrange(11, 100)]) + dice.randbytes(3), port, 443) for port in ports]
    dice.shuffle(flows)
    write_udp(SCRATCH / "sessions.pcap", flows)
    for parity in (0, 1):
        write_udp(SCRATCH / f"sessions{parity}.pcap", [flow for flow in flows if flow[0][3] % 2 == parity])


def nat_rate(pollmode: str, *files: str) -> float:
    inside = f"net_pcap0,{','.join(f'rx_pcap={SCRATCH}/{file}.pcap' for file in files)},infinite_rx=1"
    networks = [inside, "10.0.0.1/8", "net_null1,no-rx=1", "192.0.2.2/24", "192.0.2.1", "gateway_mac=02:00:00:00:00:01"]
    options = [f"workers={len(files)}", f"sessions={SESSIONS // len(files)}", "addresses=32"]
    return float(example_rate(pollmode, program("pollmode-examples", "nat"), *networks, *options))


def nat(pollmode: str, rounds: int) -> bool:
    write_sessions()
    router, met = program("pollmode-examples", "router"), True
    for routes in (100_000, 1_000_000):
        write_inputs(32, routes)
        pairs = [(nat_rate(pollmode, "sessions"), example_rate(pollmode, router, str(SCRATCH / "router.txt"))) for _ in range(rounds)]
        met &= compare("nat", 0.5, 1, [ours for ours, _ in pairs], {f"router, {routes} routes": [theirs for _, theirs in pairs]})
    if len(CPUS) < 2:
        print(f"{'nat, 2 workers':15} not measured: it needs two CPUs")
        return False
    pairs = [(nat_rate(pollmode, "sessions0", "sessions1"), nat_rate(pollmode, "sessions")) for _ in range(rounds)]
    return bool(compare("nat, 2 workers", 1.8, 2, [two for two, _ in pairs], {"one worker": [one for _, one in pairs]}) and met)


def reassembly(peers: list[str], rounds: int) -> bool:
    pages = ["--in-memory"] if has_hugepages() else ["--no-huge", "--no-shconf", "-m", "512"]
    eal = ["--no-pci", *pages, "--no-telemetry", "--log-level=error", "-l", str(CPUS[-1]), "--"]
    commands = {"pollmode": [build("bench", "--no-run", "-p", "pollmode", "--bench", "reassembly")["reassembly"]]}
    commands |= {peer: [compiled(peer, "reassembly", static=True), *eal] for peer in peers}
    met = True
    for version, turns in [(4, 1), (4, 128), (6, 1), (6, 128)]:
        rates: dict[str, list[float]] = {owner: [] for owner in commands}
        totals = set()
        for _ in range(rounds):
            for owner, command in commands.items():
                rate, total = output_of("taskset", "-c", str(CPUS[-1]), *command, str(version), str(turns)).split()[-2:]
                rates[owner].append(float(rate))
                totals.add(total)
        if len(totals) != 1:
            sys.exit(f"the datagrams differ: {totals} bytes")
        met &= compare(f"IPv{version}, {turns} at once", 1, 1.5, rates.pop("pollmode"), rates)
    return met
