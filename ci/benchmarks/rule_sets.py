"""Seeded rule sets in the manner of ClassBench, and keys that hit their rules at random.

Addresses are hosts in subnets of sites, so that prefixes nest and are shared. The shares below are our own, and not
those of ClassBench's seed files. Narrower rules come first, so that no rule hides another altogether.
"""

import random
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

KEYS = 1 << 16
ICMP, TCP, UDP, ANY = 1, 6, 17, 0
ALL_PORTS = (0, 65535)
SERVICES = [20, 21, 22, 23, 25, 53, 80, 110, 123, 135, 139, 143, 161, 179, 389, 443, 445, 514, 993, 1433, 1521, 3306, 3389, 5060, 8080]


class Rule(NamedTuple):
    source: int
    source_len: int
    destination: int
    destination_len: int
    source_ports: tuple[int, int]
    destination_ports: tuple[int, int]
    protocol: int


@dataclass
class Mix:
    """The share of each prefix length, kind of port range and protocol, in percent."""

    source_lens: dict[range, int]
    destination_lens: dict[range, int]
    source_ports: dict[str, int]
    destination_ports: dict[str, int]
    protocols: dict[int, int]


WILD, SHORT, SUBNET, SMALL, HOST = range(1), range(8, 24), range(24, 25), range(25, 32), range(32, 33)
MIXES = {
    "acl": Mix(
        source_lens={WILD: 5, SHORT: 15, SUBNET: 15, SMALL: 15, HOST: 50},
        destination_lens={WILD: 2, SHORT: 10, SUBNET: 15, SMALL: 18, HOST: 55},
        source_ports={"all": 100},
        destination_ports={"all": 30, "one": 50, "high": 5, "range": 15},
        protocols={TCP: 70, UDP: 20, ICMP: 3, ANY: 7},
    ),
    "firewall": Mix(
        source_lens={WILD: 50, SHORT: 10, SUBNET: 10, SMALL: 5, HOST: 25},
        destination_lens={WILD: 25, SHORT: 10, SUBNET: 10, SMALL: 10, HOST: 45},
        source_ports={"all": 70, "one": 10, "high": 18, "range": 2},
        destination_ports={"all": 25, "one": 55, "high": 12, "range": 8},
        protocols={TCP: 55, UDP: 30, ICMP: 5, ANY: 10},
    ),
}


def make_rules(mix: Mix, count: int) -> list[Rule]:
    dice = random.Random(count)
    sites = [dice.randrange(1 << 8, 224 << 8) << 16 for _ in range(count // 200 + 1)]
    subnets = [dice.choice(sites) | dice.randrange(256) << 8 for _ in range(count // 20 + 1)]
    hosts = [dice.choice(subnets) | dice.randrange(256) for _ in range(count // 2 + 1)]

    def prefix(shares: dict[range, int]) -> tuple[int, int]:
        length = dice.choice(dice.choices(list(shares), list(shares.values()))[0])
        return dice.choice(hosts) >> (32 - length) << (32 - length), length

    def ports(shares: dict[str, int], protocol: int) -> tuple[int, int]:
        kind = dice.choices(list(shares), list(shares.values()))[0] if protocol in (TCP, UDP) else "all"
        first = dice.choice(SERVICES) if dice.random() < 0.7 else dice.randrange(1024, 60000)
        return {"all": ALL_PORTS, "one": (first, first), "high": (1024, 65535), "range": (first, first + dice.randint(1, 1000))}[kind]

    rules: dict[Rule, None] = {}
    while len(rules) < count:
        protocol = dice.choices(list(mix.protocols), list(mix.protocols.values()))[0]
        addresses = *prefix(mix.source_lens), *prefix(mix.destination_lens)
        rules[Rule(*addresses, ports(mix.source_ports, protocol), ports(mix.destination_ports, protocol), protocol)] = None
    return sorted(rules, key=volume)


def volume(rule: Rule) -> int:
    """How many keys the rule matches."""
    source_ports, destination_ports = (last - first + 1 for first, last in (rule.source_ports, rule.destination_ports))
    return (source_ports * destination_ports * (1 if rule.protocol else 256)) << (64 - rule.source_len - rule.destination_len)


def key_within(rule: Rule, dice: random.Random) -> tuple[int, int, int, int, int]:
    """Addresses, ports and protocol."""
    source = rule.source | dice.getrandbits(32 - rule.source_len)
    destination = rule.destination | dice.getrandbits(32 - rule.destination_len)
    ports = (0, 0) if rule.protocol == ICMP else (dice.randint(*rule.source_ports), dice.randint(*rule.destination_ports))
    return source, destination, *ports, rule.protocol or dice.choice([TCP, UDP])


def write_rule_set(folder: Path, name: str, count: int) -> list[Path]:
    """Writes a file of rules and one of keys, with a line of decimal numbers for each."""
    rules, dice = make_rules(MIXES[name], count), random.Random(0)
    lines: dict[str, list[tuple[int, ...]]] = {
        "rules": [(*rule[:4], *rule.source_ports, *rule.destination_ports, rule.protocol) for rule in rules],
        "keys": [key_within(rule, dice) for rule in dice.choices(rules, k=KEYS)],
    }
    paths = [folder / f"{name}-{count}.{kind}" for kind in lines]
    for path, rows in zip(paths, lines.values()):
        path.write_text("".join(" ".join(map(str, row)) + "\n" for row in rows))
    return paths
