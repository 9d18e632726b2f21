import json

import pytest
from image_folders import image_bytes, make_images

from hvdnb.cli.main import main
from hvdnb.config.hosts import Host
from hvdnb.config.spec import ClusterSpec
from hvdnb.config.start_line import parse_line
from hvdnb.errors import ClusterError
from hvdnb.placement.layout import place
from hvdnb.placement.topology import Topology, cores_of
from hvdnb.tools.bench import suite
from hvdnb.tools.bench.tuning import TuningResult, search
from hvdnb.tools.bench.workload import PARTS, Workload

# Beside the tests whose cluster it shares.
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("training")]
TWO_SOCKETS = Topology(cores_of((c, c % 16 // 8, c % 16 // 8, c % 16) for c in range(32)))


def test_synthetic_data_gives_consistent_figures_as_text_and_json(cluster):
    results = suite.measure(cluster, Workload("dense", batch_size=8, seconds=0.2), PARTS)
    found = json.loads(json.dumps(results.as_json()))
    for part in ("training", "inference"):
        assert found[part]["images_per_second"] * found[part]["step_seconds"] == pytest.approx(16)
    assert [each["bytes"] for each in found["allreduce"]][::5] == [4, 64 * 1024**2]
    assert found["accuracy"] is None and len(found["workers"]) == 2
    assert f"{results.training.images_per_second:,.1f}" in results.as_text()


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    """Dark images and light ones. Of the four held out, one has the wrong label."""
    folder = tmp_path_factory.mktemp("bench")
    dark, light = (image_bytes((shade,) * 3) for shade in (20, 230))
    make_images(folder / "images/train", *(f"dark/{n}.jpg" for n in range(9)), data=dark)
    make_images(folder / "images/train", *(f"light/{n}.jpg" for n in range(9)), data=light)
    make_images(folder / "images/val", "dark/0.jpg", "dark/1.jpg", "light/0.jpg", data=dark)
    make_images(folder / "images/val", "light/1.jpg", data=light)
    assert main(["tfrecords", f"{folder}/images", f"{folder}/out", "--jobs=1", "--shards=2"]) == 0
    return str(folder / "out")


def save_weights(cluster, model, folder, factor="1"):
    """Untrained ones, for the two classes of `records` at 32 pixels."""
    path = str(folder / "given.weights.h5")
    cluster.run(f"""
from hvdnb.tools.bench import models, workload
if hvd.rank() == 0:
    given = models.build(workload.Workload({model!r}, image_size=32), 2)
    given.set_weights([weight * float({factor!r}) for weight in given.get_weights()])
    given.save_weights({path!r})
""")
    return path


@pytest.mark.long
def test_real_data_gives_the_accuracy_on_the_held_out_split(cluster, records):
    workload = Workload("dense", 3, image_size=4, seconds=0.05, epochs=40, data=records)
    results = suite.measure(cluster, workload, ["training", "inference"])
    speed = results.training
    assert speed.images_per_second * speed.step_seconds * speed.steps == pytest.approx(18 * 40)
    assert "top-1 0.7500, top-5 1.0000 on the val data" in results.as_text()


@pytest.mark.long
def test_the_command_prints_only_json_for_resnet_50(cluster, records, tmp_path, capsys):
    # The accuracy is that of given weights. Trained on these flat images, the model overflows.
    weights = save_weights(cluster, "resnet50", tmp_path)
    small = ["--image-size=32", "--batch-size=2", "--seconds=1", "--data", records]
    capsys.readouterr()
    assert main(["bench", "-n", "2", "--json", "--weights", weights, *small]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["workload"]["model"] == "resnet50" and found["accuracy"]["top_5"] == 1


@pytest.mark.long
def test_a_diverged_model_is_named(cluster, records, tmp_path, capsys):
    weights = save_weights(cluster, "dense", tmp_path, factor="nan")
    workload = Workload("dense", 2, image_size=32, seconds=0.05, data=records, weights=weights)
    suite.measure(cluster, workload, ["inference"])
    assert "has diverged" in capsys.readouterr().err


@pytest.mark.long
def test_tuning_prints_a_line_that_starts(capsys):
    assert main(["bench", "--tune", "--model=dense", "--seconds=1", "--inter-threads=1"]) == 0
    options = parse_line(capsys.readouterr().out.splitlines()[-1])
    assert ClusterSpec.from_options(options).inter_threads == 1


@pytest.mark.parametrize(
    ("words", "remedy"),
    [
        ("--epochs 2", "Add --data"),
        ("--batch-size 0", "1 or more"),
        ("--model vgg", "resnet50"),
        ("--data /no/such/folder", "Check the path"),
        ("--weights absent.h5", "Check the path"),
        ("-np 2", "Did you mean -n?"),
        ("-N 4 -n 2", "Raise -n"),
        ("--tune --only allreduce", "Leave out"),
    ],
)
def test_mistakes_are_refused_before_a_start(words, remedy, capsys):
    assert main(["bench", *words.split()]) == 2
    assert remedy in capsys.readouterr().err


def searched(speed, **given):
    def measure(more):
        spec = ClusterSpec.from_options(given | more)
        workers = place([(Host("a"), TWO_SOCKETS)], spec)
        return TuningResult(speed(spec, workers), workers, TWO_SOCKETS)

    return search(ClusterSpec.from_options(given), measure, trains=True)


def test_the_search_combines_real_gains_and_ignores_noise():
    def speed(spec, workers):
        if len(workers) > 8:
            raise ClusterError("Out of memory.")
        fused = 1.2 if spec.fusion_threshold == 64 * 1024**2 else 1
        return len(workers) * fused * (1.02 if spec.inter_threads else 1)

    trials, best = searched(speed)
    assert best == {"per_socket": "4", "fusion_threshold": "64MB"}
    assert [trial.failure for trial in trials if not trial.outcome] == ["Out of memory."]


def test_a_slow_first_trial_makes_no_winner():
    speeds = iter([1.0, *[2.0] * 20])
    assert searched(lambda *_: next(speeds))[1] == {}


def test_the_search_leaves_the_users_options_alone():
    trials, _ = searched(lambda *_: 1.0, workers=2, threads=4, fusion_threshold="8MB")
    assert [trial.options for trial in trials] == [{}, {"inter_threads": "1"}]
