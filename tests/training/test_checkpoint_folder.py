"""One fit at a time holds a folder, and a write that fails there does no harm."""

import errno
import os
import re
import resource
import shutil
import subprocess
import sys
from unittest import mock

import keras
import numpy as np
import pytest
from recipes import classifier, data

import hvdnb
from hvdnb import CellError, HvdnbError

pytestmark = pytest.mark.slow

HOLD = """
import fcntl, sys
file = open(sys.argv[1], "a")
fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
print("held", flush=True)
input()
"""


def fit(folder, epochs=1, model=None, **hooks):
    callbacks = [keras.callbacks.LambdaCallback(**hooks)]
    model = model or classifier()
    hvdnb.fit(model, *data(8), epochs=epochs, callbacks=callbacks, checkpoint=folder)


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_a_second_fit_is_refused_with_the_holders_name(cluster, tmp_path):
    def second_fit(epoch, logs):
        fit(tmp_path)

    holder = cluster.run(os.getpid)[0]
    with pytest.raises(CellError, match=f"in use by another fit .pid {holder} of .* on "):
        cluster.run(fit, tmp_path, on_epoch_end=second_fit)
    assert names(tmp_path) == []


def test_a_killed_holder_leaves_no_stale_lock(cluster, tmp_path):
    command = [sys.executable, "-c", HOLD, tmp_path / ".checkpoint-lock"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline() == b"held\n"
        with pytest.raises(CellError, match="in use by another fit"):
            cluster.run(fit, tmp_path)
        holder.kill()
    cluster.run(fit, tmp_path)
    assert names(tmp_path) == ["checkpoint-000001"]


def test_a_filesystem_without_locks_still_works(cluster, tmp_path, capsys):
    def fit_without_locks():
        with mock.patch("fcntl.flock", side_effect=OSError(errno.ENOLCK, "No locks available")):
            fit(tmp_path)

    cluster.run(fit_without_locks)
    assert names(tmp_path) == ["checkpoint-000001"]
    assert "cannot be locked" in capsys.readouterr().err


class Unsaveable(keras.Sequential):
    def get_config(self):
        raise NotImplementedError


@pytest.mark.parametrize("weights_only", [False, True])
def test_a_full_disk_is_named_and_leaves_nothing_partial(cluster, weights_only, tmp_path):
    def make():
        model = (Unsaveable if weights_only else keras.Sequential)(classifier().layers)
        model.compile("adam", "sparse_categorical_crossentropy")
        return model

    def fit_until_full():
        model, limits, trained = make(), resource.getrlimit(resource.RLIMIT_FSIZE), []

        def fill(epoch, logs):
            trained.extend(model.get_weights())
            resource.setrlimit(resource.RLIMIT_FSIZE, (6000, limits[1]))

        try:
            with pytest.raises(HvdnbError, match=f"{re.escape(str(tmp_path))}.*Free some space"):
                fit(tmp_path, 2, model, on_epoch_end=fill)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        return all(map(np.array_equal, trained, model.get_weights()))

    cluster.run(lambda: fit(tmp_path, 1, make()))
    before = {path: path.read_bytes() for path in tmp_path.glob("*/*")}
    assert cluster.run(fit_until_full) == [True, True]
    assert names(tmp_path) == ["checkpoint-000001"]
    assert {path: path.read_bytes() for path in tmp_path.glob("*/*")} == before
    cluster.run(lambda: fit(tmp_path, 2, make()))
    assert len(names(tmp_path)) == 2


def test_a_folder_that_vanishes_is_made_again_or_named(cluster, tmp_path, capsys):
    folder = tmp_path / "run"

    def remove(*args, **kwargs):
        if os.environ["RANK"] == "0":
            shutil.rmtree(folder)

    def remove_within_a_write():
        with mock.patch("numpy.savez", remove):
            fit(folder, 2)

    cluster.run(fit, folder, on_epoch_end=remove)
    assert "has vanished" in capsys.readouterr().err and names(folder) == ["checkpoint-000001"]
    with pytest.raises(CellError, match=f"could not be written to {folder}.*See that it exists"):
        cluster.run(remove_within_a_write)
