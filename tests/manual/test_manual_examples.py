"""Runs the manual's examples. Those that need a cluster go as far as a dry run, or the parser."""

import importlib.util
import re
import shlex
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
import yaml
from image_folders import make_images
from pages import PAGES, ROOT, all_examples, examples
from sandbox import require
from support import Kernel, long

from hvdnb.cli.main import main
from hvdnb.config.arguments import Parser

pytestmark = pytest.mark.slow

ELSEWHERE = re.compile(r"%hvd start(?! -n 2$).*", re.MULTILINE)
# What the examples take for granted.
GIVEN = """%%hvd -i x,y
import keras, numpy as np, tensorflow as tf, horovod.tensorflow as hvd
model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(10, "softmax")])
model.compile("adam", "sparse_categorical_crossentropy")
dataset = tf.data.Dataset.from_tensor_slices(hvdnb.shard(x, y)).batch(32)
train_step = lambda images, labels: tf.reduce_mean(model(images))
validate = lambda: 0.5
"""
IMAGE_MODEL = """%%hvd
layers = [keras.Input((224, 224, 3)), keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(2, "softmax")]
model = keras.Sequential(layers)
model.compile("adam", "sparse_categorical_crossentropy")
augment = lambda image, label: (tf.image.random_flip_left_right(image), label)
"""


@pytest.fixture(scope="module")
def kernel(tmp_path_factory, private_registry):
    folder = tmp_path_factory.mktemp("manual")
    (folder / "hvdnb.toml").write_text(examples(ROOT / "docs/clusters.md", "toml")[0])
    (folder / "mylib").mkdir()
    for name in ("hvdnb.sif", "settings.yaml"):
        (folder / name).touch()
    kernel = Kernel(folder)
    yield kernel
    kernel.run("%hvd stop")
    kernel.close()


def run_page(kernel, page):
    outcomes = []
    for example in examples(page, "python"):
        if ELSEWHERE.match(example):
            lines = [re.sub(r"\s+#.*", "", line) for line in example.splitlines()]
            outcomes += [kernel.ok(f"{line} --dry-run") for line in lines]
        else:
            is_bare_call = example.startswith("hvdnb.")
            outcomes.append(kernel.ok("%%hvd\n" * is_bare_call + example))
    return "".join(outcome.text for outcome in outcomes)


def test_the_readme(kernel):
    run_page(kernel, ROOT / "README.md")
    assert kernel.value("(model.predict(x, verbose=0).argmax(1) == y).mean() > 0.85") == "True"


def prepare_records(kernel):
    folder = Path(kernel.value("__import__('os').getcwd()"))
    names = [f"{split}/{n % 2}/{n}.jpg" for split in ("train", "validation") for n in range(16)]
    source = make_images(folder / "images", *names)
    assert main(["tfrecords", str(source), str(folder / "records"), "--jobs", "1"]) == 0
    kernel.ok(IMAGE_MODEL)


PAGES_AND_TRACES = {
    "clusters": " --partition=teaching",
    "kubernetes": "nvidia.com/gpu",
    "training": "",
    "checkpoints": "",
    "dashboard": "",
    "porting": "1",
    "variables": "",
    "debugging": "nobody can answer",
    "sweeps": "{'lr': ",
    "usage": "[10, 11]\n[100, 121]",
    "speed": "efficiency",
    "tfrecords": "",
}


@pytest.mark.parametrize(
    "name", [long(name) if name in ("speed", "tfrecords") else name for name in PAGES_AND_TRACES]
)
def test_a_pages_cells(kernel, name):
    kernel.ok("%hvd start -n 2\nfrom sklearn.datasets import load_digits")
    kernel.ok("x, y = (part[:200] for part in load_digits(return_X_y=True))")
    kernel.ok(GIVEN)
    if name == "tfrecords":
        prepare_records(kernel)
    assert PAGES_AND_TRACES[name] in run_page(kernel, ROOT / f"docs/{name}.md")


def test_the_page_on_pytorch(tmp_path):
    require(importlib.util.find_spec("torch"), "PyTorch")
    with closing(Kernel(tmp_path)) as kernel:
        for example in examples(ROOT / "docs/pytorch.md", "python"):
            kernel.ok(example)
        assert (
            kernel.value("type(model).__name__, (model(x) - y).abs().max().item() < 0.01")
            == "Linear True"
        )
        kernel.ok("%hvd stop")


def test_no_page_with_python_is_left_out():
    with_python = {page.stem for page in PAGES if examples(page, "python")}
    assert with_python == {*PAGES_AND_TRACES, "README", "batch", "pytorch"}


def commands(program):
    lines = (line for example in all_examples("sh") for line in example.splitlines())
    split = (shlex.split(line, comments=True) for line in lines if "[--" not in line)
    return [words[1:] for words in split if words and Path(words[0]).name == program]


@pytest.mark.parametrize("words", commands("hvdnb"), ids=" ".join)
def test_a_command_is_understood(words):
    module, parser = importlib.import_module(f"hvdnb.cli.{words[0]}"), Parser("hvdnb")
    module.add_arguments(parser)
    assert getattr(module, "parse", Parser.parse)(parser, words[1:])


def test_the_make_targets_exist():
    named = {
        name for page in PAGES for name in re.findall(r"(?m)(?:^|`)make ([\w-]+)", page.read_text())
    }
    assert "demo" in named
    subprocess.run(["make", "--dry-run", *named], cwd=ROOT, check=True, capture_output=True)


def test_the_plan_is_as_printed(tmp_path, monkeypatch, capsys):
    rows = (f"{cpu},{cpu % 40},{cpu % 40 // 20},{cpu % 40 // 20}\n" for cpu in range(80))
    (tmp_path / "node.txt").write_text("# CPU,Core,Socket,Node\n" + "".join(rows))
    monkeypatch.chdir(tmp_path)
    assert main(next(words for words in commands("hvdnb") if "--lscpu" in words)) == 0
    printed, shown = capsys.readouterr().out, examples(ROOT / "docs/placement.md", "")[0]
    without_hosts = [[r.split()[2:] for r in text.splitlines()[:5]] for text in (printed, shown)]
    assert without_hosts[0] == without_hosts[1]


@pytest.mark.parametrize("profile", all_examples("toml"))
def test_a_profile_loads(profile, tmp_path, monkeypatch):
    (tmp_path / "hvdnb.toml").write_text(profile)
    monkeypatch.chdir(tmp_path)
    assert main(["plan", "--profile", "workshop"]) == 0


def test_the_pod_template_reaches_the_manifest(kernel):
    policy, template = examples(ROOT / "docs/kubernetes.md", "yaml")
    assert yaml.safe_load(policy)["kind"] == "NetworkPolicy"
    kernel.ok(f"%%writefile pod.yaml\n{template}")
    assert "secretRef" in kernel.ok("%hvd start --image a --pod-template pod.yaml --dry-run").text


@pytest.mark.long
def test_the_exported_script(tmp_path):
    (script,) = examples(ROOT / "docs/batch.md", "python")
    data = "x, y = [[0.0], [1.0]] * 8, [0.0, 2.0] * 8"
    model = "import keras; model = keras.Sequential([keras.layers.Dense(1)]); model.compile('sgd', 'mse')"
    script = script.replace(
        "x, y = load_data()", f"import numpy; {data}; x, y = map(numpy.array, (x, y))"
    )
    (tmp_path / "job.py").write_text(script.replace("model = build_model()", model))
    done = subprocess.run([sys.executable, "job.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "5/5" in done.stdout + done.stderr, done.stderr


def test_solutions_can_be_taken_out(tmp_path):
    (words,) = (words for words in commands("jupyter") if words[0] == "nbconvert")
    assert main(["examples", str(tmp_path)]) == 0
    lesson = tmp_path / "02_ranks_and_collectives.ipynb"
    subprocess.run([sys.executable, "-m", *words[:-1], lesson], check=True)
    assert "Exercise" in lesson.read_text() and "Sum the totals" not in lesson.read_text()
