"""Stands in for a cluster's DNS: `python cluster_dns.py ADDRESS TABLE` answers from a JSON file."""

import json
import socket
import struct
import sys
from pathlib import Path


def answer(query, table):
    labels, end = [], 12
    while length := query[end]:
        labels.append(query[end + 1 : end + 1 + length].decode())
        end += 1 + length
    question, asks_for_ipv4 = query[12 : end + 5], query[end + 1 : end + 3] == b"\0\1"
    address, record = table.get(".".join(labels)), b""
    if address and asks_for_ipv4:
        record = struct.pack(">HHHIH", 0xC00C, 1, 1, 0, 4) + socket.inet_aton(address)
    flags = 0x8580 if address else 0x8583  # The last digit says that there is no such name.
    return query[:2] + struct.pack(">5H", flags, 1, bool(record), 0, 0) + question + record


if __name__ == "__main__":
    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind((sys.argv[1], 53))
        while True:
            query, asker = server.recvfrom(512)
            server.sendto(answer(query, json.loads(Path(sys.argv[2]).read_text())), asker)
