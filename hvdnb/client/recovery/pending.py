"""The rescue that a `Cluster` has still to bring back."""

import sys
import time
from collections.abc import Container

from hvdnb.client.recovery.plan import make_plan
from hvdnb.client.recovery.restoration import CallOnEach, Restoration
from hvdnb.client.recovery.sent_values import SentValues
from hvdnb.client.recovery.store import Contents, Store
from hvdnb.client.recovery.table import describe
from hvdnb.client.registry import Record

_POLL_SECONDS = 0.05
_REPLACED = "the variables of {} replace earlier saved ones, which were never recovered."


class PendingRescue:
    """At most one. It passes from cluster to cluster when a start line replaces the workers."""

    def __init__(self) -> None:
        self.sent = SentValues()
        self._store: Store | None = None
        # After a restoration that broke off, the workers have only a part of what is stored.
        self.is_half_restored = False

    def exists(self) -> bool:
        return self._store is not None and self._store.exists()

    def take_from(self, record: Record) -> None:
        """Waits for the rescue of these workers, if one is under way."""
        while record.state().is_rescuing and not record.ending():
            time.sleep(_POLL_SECONDS)
        store = Store(record.folder)
        if not store.exists() or (self._store and self._store.folder == store.folder):
            return
        if self.is_half_restored and self.exists():
            store.remove()
        else:
            if self.exists():
                print(f"hvdnb: {_REPLACED.format(record.name)}", file=sys.stderr)
            self.discard()
            self._store = store

    def discard(self) -> None:
        if self._store:
            self._store.remove()
        self._store, self.is_half_restored = None, False

    def restore(self, size: int, call: CallOnEach, defined: set[str]) -> str:
        """Leaves out the names that the workers have `defined` since. Returns the table."""
        assert self._store
        contents = self._store.contents()
        newer = set() if self.is_half_restored else defined
        resendable: Container[str] = self.sent
        if size != contents.size:
            resendable = self._as_the_dead_had_them(contents, call)
        plan = make_plan(contents, size, resendable, newer)
        self.is_half_restored = True
        Restoration(self._store, contents, plan, self.sent, call).run()
        self.discard()
        return describe(contents, plan)

    def _as_the_dead_had_them(self, contents: Contents, call: CallOnEach) -> set[str]:
        """The scattered data whose missing parts the notebook still has."""
        saved = next(iter(contents.ranks.values()))
        dead = [rank for rank in range(len(saved.census)) if rank not in contents.ranks]

        def is_as_it_was(name: str, rank: int) -> bool:
            if not (then := saved.census[rank].get(name)):
                return False
            part = self.sent.for_rank(name, rank, contents.size)
            return all(call("hvdnb.worker.rescue.restoring:has_digest", [(part, then.digest)]))

        scattered = [n for n, each in saved.variables.items() if each.is_scattered and dead]
        return {n for n in scattered if n in self.sent and all(is_as_it_was(n, r) for r in dead)}
