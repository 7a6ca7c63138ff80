"""Captures and flow rules to feed to a run."""

import itertools
import random
import struct


def write_flows(folder, count):
    """Writes `count` exact five-tuple rules, and a capture whose frames hit them all at random."""
    dice = random.Random(count)
    flows = [(dice.randbytes(4), dice.randbytes(4), dice.randrange(1, 65536), dice.randrange(1, 65536)) for _ in range(count)]
    with open(folder / f"{count}.rules", "w") as rules:
        for source, destination, source_port, destination_port in flows:
            addresses = [".".join(map(str, address)) for address in (source, destination)]
            pattern = "eth / ipv4 src is {} dst is {} / udp src is {} dst is {}".format(*addresses, source_port, destination_port)
            rules.write(f"flow create 0 ingress pattern {pattern} / end actions count / queue index 0 / end\n")
    write_udp(folder / f"{count}.pcap", dice.choices(flows, k=200_000))


def write_udp(path, flows, lengths=None):
    """Writes a frame, by default of 64 bytes, for each of `flows`, to the address of the first pcap port."""
    with open(path, "wb") as capture:
        capture.write(struct.pack("<IHHiIII", 0xA1B2C3D4, 2, 4, 0, 0, 65535, 1))
        for (source, destination, *ports), length in zip(flows, lengths or itertools.repeat(64)):
            start, addresses = struct.pack(">BBHHHBB", 0x45, 0, length - 14, 0, 0, 64, 17), source + destination
            ip = start + struct.pack(">H", -int.from_bytes(start + addresses, "big") % 0xFFFF) + addresses
            frame = b"\x02pcap\0" + bytes([2] * 6) + b"\x08\x00" + ip + struct.pack(">HHHH", *ports, length - 34, 0) + bytes(length - 42)
            capture.write(struct.pack("<IIII", 0, 0, len(frame), len(frame)) + frame)
