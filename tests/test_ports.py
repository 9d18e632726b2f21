"""Ports within a range, and an agent whose first calls are refused."""

import socket
import threading
from contextlib import ExitStack

import pytest
import zmq

from hvdnb import ClusterError, UsageError
from hvdnb.agent.__main__ import _call_coordinator
from hvdnb.agent.messages import Welcome
from hvdnb.agent.ticket import LOOPBACK, Rendezvous, Ticket
from hvdnb.config.spec import ClusterSpec
from hvdnb.coordinator.server import Server
from hvdnb.system.ports import port_of, reserve_port


@pytest.mark.parametrize("ports", ["40000-40100", " 40000 - 40100", "40000:40100", [40000, 40100]])
def test_a_range_is_read(ports):
    assert ClusterSpec.from_options({"ports": ports}).ports == (40000, 40100)


@pytest.mark.parametrize("ports", [40000, "80-200", "40100-40000", "60000-70000", "4000-4005", ""])
def test_a_range_that_cannot_work_is_refused(ports):
    with pytest.raises(UsageError, match=r"--ports: .*(like 40000-40100|20 ports or more)"):
        ClusterSpec.from_options({"ports": ports})


def test_each_port_is_given_once_until_none_is_left():
    # Below the ports that the system hands out, and on an address that no other test uses.
    address, allowed = "127.0.9.1", (21000, 21004)
    with ExitStack() as stack:
        stack.enter_context(socket.create_server((address, 21002)))
        taken = []
        for _ in range(4):
            taken.append(port_of(stack.enter_context(reserve_port(address, allowed, taken))))
        assert sorted(taken) == [21000, 21001, 21003, 21004]
        with pytest.raises(ClusterError, match="Too few of the ports 21000-21004"):
            reserve_port(address, allowed, taken)
        socket.create_server((address, taken[0])).close()


def test_an_agent_calls_again_after_a_refusal():
    key, secret = zmq.curve_keypair()
    welcome = Welcome(ClusterSpec(), {}, "/", "3.11", True, False)
    servers = []

    def open_late():
        servers.append(server := Server([], None, Rendezvous(secret.decode(), port)))
        for peer, _ in server.receive(30):
            server.send(peer, welcome)

    with reserve_port(LOOPBACK, None) as reservation:
        port = port_of(reservation)
        (opener := threading.Timer(0.5, open_late)).start()
        ticket = Ticket(key.decode(), socket.gethostname(), {LOOPBACK: port})
        line, _, answer = _call_coordinator(ticket, "pod")
    opener.join()
    line.close()
    servers[0].socket.close()
    assert answer == welcome
