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
            packet = (ipv4_udp if len(source) == 4 else ipv6_udp)(source + destination, ports, length - 14)
            frame = (b"\x02pcap\0" + bytes([2] * 6) + packet).ljust(length, b"\0")
            capture.write(struct.pack("<IIII", 0, 0, len(frame), len(frame)) + frame)


def ipv4_udp(addresses, ports, length):
    start = struct.pack(">BBHHHBB", 0x45, 0, length, 0, 0, 64, 17)
    checksum = struct.pack(">H", -int.from_bytes(start + addresses, "big") % 0xFFFF)
    return b"\x08\x00" + start + checksum + addresses + struct.pack(">HHHH", *ports, length - 20, 0)


def ipv6_udp(addresses, ports, length):
    udp = struct.pack(">HHH", *ports, length - 40)
    checksum = -(int.from_bytes(addresses + udp, "big") + length - 40 + 17) % 0xFFFF or 0xFFFF
    return b"\x86\xdd" + struct.pack(">IHBB", 6 << 28, length - 40, 17, 64) + addresses + udp + struct.pack(">H", checksum)
