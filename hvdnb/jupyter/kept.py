"""Finds the kept clusters that this notebook has left, as by a restart of its kernel."""

import os

from hvdnb.client import registry
from hvdnb.client.owner import Owner
from hvdnb.client.recovery.store import Store
from hvdnb.client.registry import Record
from hvdnb.config.spec import ClusterSpec


def of_this_notebook() -> list[Record]:
    """Those of its earlier kernels, the oldest first."""
    me = Owner.this_process(connected=False)
    return [
        record
        for record, owner in _left()
        if owner.process != me.process and _is_same_notebook(owner, me)
    ]


def of_this_folder() -> list[Record]:
    me = Owner.this_process(connected=False)
    return [record for record, owner in _left() if owner.folder == me.folder]


def rescued() -> Record | None:
    """The last of its clusters, kept or not, whose rescued variables are still there."""
    me = Owner.this_process(connected=False)
    for record in reversed(registry.all_records()):
        owner = Owner.read(record) if record.is_here and Store(record.folder).exists() else None
        if owner and not owner.process.is_alive() and _may_be_same_notebook(owner, me):
            return record
    return None


def started_by(spec: ClusterSpec) -> Record | None:
    """The one that this start line has started before."""
    if not spec.keep:
        return None
    if spec.name:
        return next((record for record in registry.running() if record.spec == spec), None)
    me = Owner.this_process(connected=False)
    for record, owner in reversed(_left()):
        if record.has_options(spec) and _may_be_same_notebook(owner, me):
            return record
    return None


def _left() -> list[tuple[Record, Owner]]:
    """Those that no other living process drives."""
    kept = (record for record in registry.running() if record.spec.keep and record.is_here)
    return [
        (record, owner)
        for record in kept
        if (owner := Owner.read(record))
        and (owner.process.pid == os.getpid() or not owner.process.is_alive())
    ]


def _may_be_same_notebook(owner: Owner, me: Owner) -> bool:
    """Outside JupyterLab a kernel does not know its notebook, and the folder has to do."""
    is_nameless = not (owner.notebook or me.notebook) and owner.folder == me.folder
    return is_nameless or _is_same_notebook(owner, me)


def _is_same_notebook(owner: Owner, me: Owner) -> bool:
    """A restarted kernel keeps its id, and a new one for the same notebook its path."""
    has_same_kernel = me.kernel is not None and owner.kernel == me.kernel
    return has_same_kernel or (me.notebook is not None and owner.notebook == me.notebook)
