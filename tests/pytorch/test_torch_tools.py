"""Batch jobs, the benchmark, the doctor and other libraries, with `--framework torch`."""

import json
import os
import subprocess
import sys

import nbformat
import pytest
from torch_programs import MODELS, PRELUDE, assert_as_one_process

import hvdnb
from hvdnb.internals.torch import TORCH_ON_DEMAND
from hvdnb.system.ports import free_port
from hvdnb.toolchain import find_mpi
from hvdnb.toolchain.horovod.proof import local_environment
from hvdnb.toolchain.mpi.mpiexec import local_command
from hvdnb.tools.bench import suite
from hvdnb.tools.bench.workload import PARTS, Workload
from hvdnb.tools.doctor import examination, gpu_trials
from hvdnb.tools.doctor.gather.host import worker_host

FOR_TORCHRUN = """
import argparse, os, torch, torch.distributed as dist
from torch.distributed.elastic.multiprocessing.errors import record
from torch.utils.data import DataLoader, DistributedSampler

@record
def main(rate):
    dist.init_process_group("gloo")
    torch.manual_seed(int(os.environ["LOCAL_RANK"]))
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    optimizer, rows = torch.optim.SGD(model.parameters(), rate), torch.arange(16.0)[:, None] / 16
    for batch in DataLoader(rows, 2, sampler=DistributedSampler(rows)):
        optimizer.zero_grad(); (model(batch) - 3 * batch).square().mean().backward(); optimizer.step()
    if dist.get_rank() == 0:
        print(f"weight {model.module.weight.item():.5f}")
    dist.destroy_process_group()

if __name__ == "__main__":
    parser = argparse.ArgumentParser(); parser.add_argument("--rate", type=float)
    main(parser.parse_args().rate)
"""
LIBRARIES = {
    "accelerate": """
from accelerate import Accelerator
library, net = Accelerator(cpu=True), make()
model, optimizer = library.prepare(net, torch.optim.Adam(net.parameters(), 0.01))
backward = library.backward""",
    "lightning_fabric": """
from lightning_fabric import Fabric
library, net = Fabric(accelerator="cpu", devices=hvd.size(), strategy="ddp"), make()
library.launch()
model, optimizer = library.setup(net, torch.optim.Adam(net.parameters(), 0.01))
backward = library.backward""",
}
THROUGH_A_LIBRARY = """
for step in range(steps_of(optimizer), {}):
    loss = nn.functional.mse_loss(model(x[step, r::n]), y[step, r::n])
    1 / ((r, step) != (1, {}))
    backward(loss); optimizer.step(); optimizer.zero_grad()"""


def output_of(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=200, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
def test_a_script_for_torchrun_gives_its_result_under_hvdnb_run(tmp_path):
    (script := tmp_path / "train.py").write_text(FOR_TORCHRUN)
    ours = [sys.executable, "-m", "hvdnb", "run", "-n", "2", "--framework", "torch"]
    theirs = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    theirs += ["--master-addr=127.0.0.1", f"--master-port={free_port('127.0.0.1', None)}"]
    expected = output_of(
        *theirs, script, "--rate", "0.3", env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    )
    assert expected.startswith("weight") and expected in output_of(*ours, script, "--rate", "0.3")


@pytest.mark.long
def test_an_exported_notebook_runs_under_mpiexec(tmp_path):
    training = f"%%hvd\n{PRELUDE}\n{MODELS['ddp']}\ntrain(model, optimizer, 3)\n"
    training += "if r == 0: print('equal', distance(model, optimizer) < 1e-5)"
    sources = "%load_ext hvdnb\n%hvd start -n 2 --framework torch", training
    cells = [nbformat.v4.new_code_cell(source) for source in sources]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), tmp_path / "a.ipynb")
    output_of(sys.executable, "-m", "hvdnb", "export", "a.ipynb", "-o", "a.py", cwd=tmp_path)
    command = [*local_command(find_mpi(), 2), sys.executable, "a.py"]
    assert "equal True" in output_of(*command, cwd=tmp_path, env=local_environment(find_mpi()))


def test_the_benchmark_measures_all_its_parts(pair):
    results = suite.measure(pair, Workload("deep-conv", 8, seconds=0.1), PARTS).as_json()
    assert results["training"]["steps"] > 0 and results["inference"]["images_per_second"] > 0
    assert json.loads(json.dumps(results))["allreduce"][-1]["bytes"] == 64 * 1024**2


@pytest.mark.parametrize(("name", "count"), [("dense", 203_530), ("resnet50", 25_583_592)])
def test_a_benchmarks_model_has_as_many_trainable_weights_as_in_keras(name, count):
    from hvdnb.tools.bench import torch_models

    assert sum(each.numel() for each in torch_models.build(Workload(name)).parameters()) == count


def test_the_doctor_examines_the_workers_without_tensorflow(pair):
    here = pair.run(worker_host, [], "torch")[0]
    findings = examination.examine_from(here, [], pair).findings
    checks = {finding.check for finding in findings}
    assert {"torch", "gpus", "versions"} <= checks and not checks & {"tensorflow", "horovod"}
    assert [finding for finding in findings if finding.status == "problem"] == []
    assert pair.run("import sys; 'tensorflow' in sys.modules") == [False, False]
    trials = list(gpu_trials.trials(pair))
    assert [trial.status for trial in trials] == ["problem", *["ok"] * 5]  # These are CPUs.


def test_the_private_names_that_no_worker_checks_are_there():
    TORCH_ON_DEMAND.check()


@pytest.mark.slow
@pytest.mark.parametrize("library", LIBRARIES)
def test_a_library_trains_and_survives_a_raise(pair, library):
    pair.run(LIBRARIES[library])
    with pytest.raises(hvdnb.CellError, match="ZeroDivisionError"):
        pair.run(THROUGH_A_LIBRARY.format(6, 3))
    pair.run(THROUGH_A_LIBRARY.format(6, -1))
    assert_as_one_process(pair, steps=6)


@pytest.mark.long
def test_a_pretrained_model_is_fine_tuned_as_in_one_process():
    program = """
import copy, torch, transformers
name = "sentence-transformers/all-MiniLM-L6-v2"
tokenizer = hvdnb.once(lambda: transformers.AutoTokenizer.from_pretrained(name))
torch.manual_seed(0)
alone = transformers.AutoModelForSequenceClassification.from_pretrained(name).eval()  # No dropout.
model = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(alone))
batch = tokenizer(["a fine film", "a dull film", "so good", "so bad"], padding=True, return_tensors="pt")
batch["labels"], losses = torch.tensor([1, 0, 1, 0]), []
for each, own in (model, slice(hvd.rank(), None, 2)), (alone, slice(None)):
    optimizer = torch.optim.SGD(each.parameters(), 0.05)
    for step in range(5):
        loss = each(**{key: rows[own] for key, rows in batch.items()}).loss
        optimizer.zero_grad(); loss.backward(); optimizer.step(); losses.append(loss.item())
losses[5] > losses[9], max((p - q).abs().max().item() for p, q in zip(model.parameters(), alone.parameters())) < 1e-5"""
    with hvdnb.Cluster(workers=2, framework="torch") as cluster:
        assert cluster.run(program) == [(True, True)] * 2
