"""Routing tables in the shape of the Internet's, and traffic that hits all their routes."""

import functools
import random
import socket
from dataclasses import dataclass

# Counted in the full table that github.com/gaissmai/bart keeps as test data: the routes of each length, and how many
# blocks of a size have longer routes in them. Lengths with fewer than ten routes are left out.
LENGTHS = {
    32: {8: 16, 9: 13, 10: 38, 11: 103, 12: 299, 13: 581, 14: 1203, 15: 2100, 16: 13490, 17: 8235, 18: 13798, 19: 24870,
         20: 42611, 21: 50750, 22: 108623, 23: 96510, 24: 537698, 25: 20, 27: 11, 28: 18, 29: 17, 32: 886},
    128: {20: 16, 24: 30, 26: 15, 27: 20, 28: 193, 29: 4371, 30: 650, 31: 284, 32: 22548, 33: 2926, 34: 2603, 35: 1043,
          36: 5996, 37: 880, 38: 1617, 39: 1377, 40: 13418, 41: 903, 42: 2301, 43: 1001, 44: 14365, 45: 1553, 46: 3039,
          47: 3153, 48: 75488, 49: 11, 56: 24, 58: 20, 64: 184, 126: 19, 127: 42},
}
BLOCKS = {32: {16: 25398}, 128: {16: 59, 24: 7224, 32: 10906, 40: 19078}}
# They keep clear of the router's own networks.
FIRST_BYTES = {32: [byte for byte in range(1, 224) if byte not in (127, 192, 198)], 128: [0x24, 0x26, 0x28, 0x2A, 0x2C]}
NEXT_HOPS = 16


@dataclass
class Table:
    # Each prefix, with its next hop, in no order.
    routes: list[tuple[str, int]]
    # An address in each prefix, in another order.
    destinations: list[bytes]


def text_of(address: bytes) -> str:
    return socket.inet_ntop(socket.AF_INET if len(address) == 4 else socket.AF_INET6, address)


@functools.cache
def table(bits: int, count: int) -> Table:
    dice, lengths = random.Random(count), LENGTHS[bits]
    blocks = {8: FIRST_BYTES[bits]}

    def within_a_block(length: int) -> int:
        size = max((size for size in blocks if size < length), default=8)
        return dice.choice(blocks[size]) << length - size | dice.getrandbits(length - size)

    for size, number in BLOCKS[bits].items():
        chosen: set[int] = set()
        while len(chosen) < number * max(1, count / sum(lengths.values())):
            chosen.add(within_a_block(size))
        blocks[size] = sorted(chosen)
    prefixes: dict[tuple[int, int], None] = {}
    for length in dice.choices(list(lengths), list(lengths.values()), k=count):
        while (prefix := (within_a_block(length) << bits - length, length)) in prefixes:
            pass
        prefixes[prefix] = None
    routes = [(f"{text_of(start.to_bytes(bits // 8))}/{length}", dice.randrange(NEXT_HOPS)) for start, length in prefixes]
    destinations = [(start | dice.getrandbits(bits - length)).to_bytes(bits // 8) for start, length in prefixes]
    dice.shuffle(destinations)
    return Table(routes, destinations)
