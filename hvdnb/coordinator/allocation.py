"""The coordinator's main loop: gets hosts, runs workers on them, and gives the hosts back.

It runs apart from the notebook's kernel, so that it can clean up after a killed kernel, or
outlive it with --keep. Hosts that had to be queued for are kept from one generation of workers
to the next.
"""

import os
import signal
import time
import traceback
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from hvdnb.coordinator.agents import Agents
from hvdnb.coordinator.generation import Generation
from hvdnb.coordinator.state import (
    HEARTBEAT_FILE,
    HEARTBEAT_SECONDS,
    LAUNCH_LOG,
    LEFT_BEHIND,
    RESTART_SIGNAL,
    ClusterRequest,
    State,
    Successor,
)
from hvdnb.errors import ClusterError, EndReason, HvdnbError
from hvdnb.launchers.choice import choose_launcher
from hvdnb.protocol.endings import Ending
from hvdnb.system.files import write_privately
from hvdnb.system.logs import log, log_to_folder
from hvdnb.system.processes import adopt_orphans, kill_descendants

# For this long hosts without workers are kept, unless --idle-timeout is shorter.
HOLD_SECONDS = 600.0
_HOLDING_POLL_SECONDS = 0.1
# The coordinator's own decisions, for which no other cause need be looked for.
_OWN_REASONS = (EndReason.STOPPED, EndReason.KERNEL_ENDED, EndReason.NO_ANSWER)
# After these the hosts may be as good as before.
_WORKERS_REASONS = (EndReason.WORKER_DIED, EndReason.FAILED)


class Allocation:
    """Owns the launcher and the agents of one cluster."""

    def __init__(self, folder: Path, request: ClusterRequest) -> None:
        self._folder, self._request = folder, request
        self._launcher = choose_launcher(request.spec, folder)
        self._agents = Agents(request.spec, folder, self._launcher)
        self._asked_to_stop = self._asked_to_restart = False
        self._held_until = self._beat_at = 0.0

    def run(self) -> None:
        adopt_orphans()
        signal.signal(signal.SIGTERM, self._hear_signal)
        signal.signal(RESTART_SIGNAL, self._hear_signal)
        try:
            while self._run_generation() and (successor := self._hold()):
                self._move_on(successor)
        finally:
            self._give_back()

    def _hear_signal(self, number: int, _: object) -> None:
        if number == signal.SIGTERM:
            self._asked_to_stop = True
        else:
            self._asked_to_restart = True

    def _run_generation(self) -> bool:
        """Returns whether the hosts are kept."""
        write_output_to(self._folder)
        launcher, agents = self._launcher, self._agents
        generation = Generation(
            self._folder, self._request.spec, launcher, agents, self._check_requests
        )
        looks_for_cause = False
        try:
            generation.run()
        except HvdnbError as error:
            ending = Ending.of(error)
            looks_for_cause = launcher.is_remote and ending.reason not in _OWN_REASONS
        except Exception:
            text = f"The coordinator of the workers failed:\n{traceback.format_exc()}"
            ending = Ending(EndReason.FAILED, text)
        try:
            if not ending.reason.is_deliberate:
                generation.rescue(self._is_rescue_called_off)
            log.info("stopping the workers: %s", ending.reason)
            may_hold = generation.has_placed_ranks and self._may_hold(ending)
            agents.stop(for_good=not may_hold)
            if looks_for_cause:  # A lost host or an ended job first shows as an error of MPI.
                ending = launcher.explain_end(agents.find_cause() or ending)
            if may_hold := may_hold and self._may_hold(ending):
                agents.wait_for_exit()
            if holds := may_hold and agents.all_stay():
                generation.close()
                seconds = min(HOLD_SECONDS, self._request.spec.idle_timeout or HOLD_SECONDS)
                self._held_until = time.time() + seconds
                generation.publish(held_until=self._held_until)
            log.info("ended: %s", ending.reason)
            with suppress(OSError):
                ending.write(self._folder)
            agents.wait_for_exit()
        finally:
            generation.close()
        return holds

    def _is_rescue_called_off(self) -> bool:
        self._beat()
        return self._asked_to_stop or self._asked_to_restart or self._is_orphaned()

    def _may_hold(self, ending: Ending) -> bool:
        if not self._launcher.keeps_hosts or self._asked_to_stop:
            return False
        is_restart = self._asked_to_restart and ending.reason == EndReason.STOPPED
        return is_restart or ending.reason in _WORKERS_REASONS

    def _beat(self) -> None:
        if time.time() > self._beat_at:
            self._beat_at = time.time() + HEARTBEAT_SECONDS
            with suppress(OSError):
                (self._folder / HEARTBEAT_FILE).touch()

    def _check_requests(self) -> None:
        self._beat()
        if self._asked_to_stop or self._asked_to_restart:
            raise ClusterError("The workers were stopped.", reason=EndReason.STOPPED)
        if self._is_orphaned():
            text = "The kernel that started the workers has ended."
            raise ClusterError(text, reason=EndReason.KERNEL_ENDED)

    def _is_orphaned(self) -> bool:
        owner = self._request.owner
        return owner is not None and not owner.is_alive()

    def _hold(self) -> Successor | None:
        """Waits for a notebook to ask for new workers. None if the hosts are to be given back."""
        log.info("keeping the hosts for a restart")
        while time.time() < self._held_until and self._agents.all_stay():
            if self._asked_to_stop or self._is_orphaned():
                break
            # A job that was cancelled a moment ago must not be handed on.
            may_go_on = Successor.is_offered(self._folder) and self._agents.all_still_stay()
            if may_go_on and (successor := Successor.take(self._folder)):
                return successor
            self._beat()
            self._agents.listen(_HOLDING_POLL_SECONDS)
        with suppress(OSError):
            replace(State.read(self._folder), held_until=None).write(self._folder)
        return None

    def _move_on(self, successor: Successor) -> None:
        """The new workers get the notebook's present folder and variables, as at a new start."""
        log.info("going on in %s", successor.folder)
        self._asked_to_restart, self._beat_at = False, 0.0
        self._folder, self._request = Path(successor.folder), successor.request
        os.environ.clear()
        os.environ.update(successor.environment)
        with suppress(OSError):
            os.chdir(successor.working_folder)
        self._agents.begin_again(self._request.spec, self._folder)

    def _give_back(self) -> None:
        log.info("giving the hosts back")
        try:
            self._agents.stop(for_good=True)
            self._launcher.stop()
        except HvdnbError as error:
            log.error("%s", error)
            with suppress(OSError):
                write_privately(self._folder / LEFT_BEHIND, str(error))
        finally:
            kill_descendants()


def write_output_to(folder: Path) -> None:
    with open(folder / LAUNCH_LOG, "ab", buffering=0) as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    log_to_folder(folder, "coordinator")
