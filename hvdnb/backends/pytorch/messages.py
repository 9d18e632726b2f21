"""`send` and `recv` between two ranks. These do not meet first, since they may be asynchronous."""

from contextlib import suppress
from typing import Any

import torch
from mpi4py import MPI
from torch.distributed import Work

from hvdnb.backends.pytorch.channel import ANNOUNCEMENT_BYTES, Channel, as_announcement
from hvdnb.backends.pytorch.host_tensors import as_bytes, describe, on_host, write_back
from hvdnb.errors import UsageError
from hvdnb.worker import interrupts
from hvdnb.worker.agreement import Released

_LARGEST = 2**31 - 1


class Mailbox:
    """A channel's messages. Each is an announcement and then the data, which MPI has a copy of."""

    def __init__(self, channel: Channel) -> None:
        self.channel, self.comm = channel, channel.comm.Dup()
        self.unfinished: set[Message] = set()
        # Whether a message of this job or an earlier one may still be under way.
        self.was_used = False
        # MPI may still use the memory of these.
        self._abandoned: list[Message] = []

    def discard_all(self) -> None:
        """On all ranks, so that no later `recv` gets what a failed cell has sent."""
        for message in self.unfinished:
            if not message.cancel():
                self._abandoned.append(message)
        old, self.comm = self.comm, self.channel.comm.Dup()
        if not self._abandoned:
            old.Free()
        self.unfinished, self.was_used = set(), False


class Message(Work):
    """Without a `peer`, it is received from any rank."""

    def __init__(self, box: Mailbox, tensor: Any, peer: int | None, tag: int, sends: bool) -> None:
        super().__init__()
        if tensor.numel() * tensor.element_size() > _LARGEST:
            raise UsageError("A message can have 2 GiB. Send the tensor in parts.")
        self._box, self._comm, self._tensor = box, box.comm, tensor
        self._peer, self._tag, self._sends = peer, tag, sends
        self._own = as_announcement(describe(tensor))
        self._said = bytearray(self._own if sends else ANNOUNCEMENT_BYTES)
        self._is_announced = self._is_done = False
        if sends:
            self._flat = on_host(tensor).clone()
        else:
            self._flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
        with interrupts.postponed():
            box.unfinished.add(self)
            box.was_used = True
            # A synchronous send ends only once its receiver has come.
            post = self._comm.Issend if sends else self._comm.Irecv
            self._announcement = post(self._said, MPI.ANY_SOURCE if peer is None else peer, tag)
            self._data = None if peer is None else self._post_data()

    def wait(self, timeout: Any = None) -> bool:
        activity = self._box.channel.activity
        activity.wait_until(self._has_met)
        with activity.transferring("message"):
            activity.wait_until(self.is_completed)
        return True

    def is_completed(self) -> bool:
        if not self._is_done and self._has_met() and self._data is not None and self._data.Test():
            if not self._sends:
                write_back(self._tensor, self._flat)
            self._is_done = True
            self._box.unfinished.discard(self)
        return self._is_done

    def _source_rank(self) -> int | None:
        return self._peer

    def cancel(self) -> bool:
        """Returns whether MPI has let go of it."""
        requests = [request for request in (self._announcement, self._data) if request]
        if not self._sends:
            for request in requests:
                request.Cancel()
        with suppress(MPI.Exception):  # The data was too long, and has been cut off.
            return bool(MPI.Request.Testall(requests))
        return True

    def _post_data(self) -> Any:
        post = self._comm.Isend if self._sends else self._comm.Irecv
        return post(as_bytes(self._flat), self._peer, self._tag)

    def _has_met(self) -> bool:
        if self._is_done:
            return True
        if self._box.channel.is_aborted:
            raise Released("Another rank has left the cell.")
        if self._comm is not self._box.comm:
            raise UsageError("This message was discarded when a cell failed. Send it again.")
        with interrupts.postponed():
            if not self._is_announced and self._announcement.Test(status := MPI.Status()):
                self._is_announced = True
                if self._data is None:
                    self._peer = status.source
                    self._data = self._post_data()
        if self._is_announced and self._said != self._own:
            raise UsageError(
                f"This rank expects {self._own.decode().strip()}, but has been sent "
                f"{self._said.decode().strip()}. Receive into a tensor of that size and type."
            )
        return self._is_announced
