"""Sharding, transfers and what is shown, with PyTorch's objects."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch_programs import MODELS, assert_as_one_process

import hvdnb
from hvdnb.client.cell import Cell


@given(st.integers(0, 60), st.integers(1, 9), st.integers(1, 5))
def test_batches_are_dealt_with_every_row_once_and_none_empty(count, batch_size, size):
    from hvdnb.backends.pytorch.sharding import deal

    rows = list(range(count))
    batches = [rows[start : start + batch_size] for start in range(0, count, batch_size)]
    if 0 < count < size:
        with pytest.raises(hvdnb.UsageError, match="too few"):
            deal(batches, size, drops_last=False)
        return
    steps = deal(batches, size, drops_last=False)
    assert [row for step in steps for batch in step for row in batch] == rows
    assert all(len(step) == size and all(step) for step in steps)
    assert max((len(batch) for step in steps for batch in step), default=0) <= batch_size + 1


@pytest.mark.parametrize(
    ("count", "options"),
    [(25, "shuffle=True"), (28, ""), (12, "shuffle=True, num_workers=1"), (4, "")],
)
def test_a_sharded_loader_gives_every_row_once_in_as_many_steps(trio, count, options):
    found = trio.run(
        f"torch.manual_seed(r); loader = hvdnb.shard(DataLoader(range({count}), 4, {options}))\n"
        "len(loader), [[batch.tolist() for batch in loader] for _ in range(2)]"
    )
    orders = []
    for epoch in range(2):
        assert {len(epochs[epoch]) for _, epochs in found} == {length for length, _ in found}
        orders.append([row for _, epochs in found for batch in epochs[epoch] for row in batch])
        assert sorted(orders[-1]) == list(range(count))
    assert len({length for length, _ in found}) == 1
    assert (orders[0] != orders[1]) == ("shuffle" in options)


def test_tensors_datasets_and_streams_are_sharded(pair):
    found = pair.run("""
class Stream(torch.utils.data.IterableDataset):
    def __iter__(self): return iter(range(5))
rows = torch.arange(5)
a, b = hvdnb.shard(rows, np.arange(5))
[a.tolist(), type(a).__name__, type(b).__name__, [int(i) for i, in hvdnb.shard(TensorDataset(rows))],
 len(hvdnb.shard(TensorDataset(rows), even=True)), list(hvdnb.shard(Stream()))]""")
    assert found == [
        [[0, 1, 2], "Tensor", "ndarray", [0, 1, 2], 3, [0, 2, 4]],
        [[3, 4], "Tensor", "ndarray", [3, 4], 3, [1, 3]],
    ]
    with pytest.raises(hvdnb.CellError, match="Leave out its DistributedSampler"):
        pair.run("hvdnb.shard(DataLoader(rows, sampler=torch.utils.data.DistributedSampler(rows)))")


def test_tensors_and_modules_travel_both_ways(pair):
    import torch

    tied = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    tied[1].weight = tied[0].weight
    tensors = [
        torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last),
        torch.rand(4, 4).bfloat16()[::2, 1],
        torch.tensor(3.0, requires_grad=True),
        torch.empty(0, 3, dtype=torch.int8),
        torch.tensor([True]).expand(2, 2),
        torch.tensor([1 + 2j]).conj(),
        torch.eye(2).to_sparse(),
    ]
    pair.push(tensors=tensors, tied=tied)
    for sent, back in zip(tensors, pair.pull("tensors", 1), strict=True):
        torch.testing.assert_close(back, sent, rtol=0, atol=0)
        assert back.requires_grad == sent.requires_grad
    assert (
        pair.run("tensors[0].add_(r).stride(), tied[0].weight is tied[1].weight")
        == [(tensors[0].stride(), True)] * 2
    )
    assert torch.equal(pair.pull("tensors")[0], tensors[0])
    pair.scatter(rows=torch.arange(5))
    assert torch.equal(pair.gather("rows"), torch.arange(5))


@pytest.mark.parametrize("kind", MODELS)
def test_a_pulled_model_is_a_plain_module(pair, kind):
    import torch

    pair.run(MODELS[kind] + "\ntrain(model, optimizer, 3)\nwith torch.no_grad(): out = model(x[0])")
    model, x, out = pair.pull("model", 1), pair.pull("x"), pair.pull("out")
    assert [type(each) for each in (model, model[0])] == [torch.nn.Sequential, torch.nn.Linear]
    assert {type(each) for each in model.parameters()} == {torch.nn.Parameter}
    torch.testing.assert_close(model(x[0]), out)
    pair.run("state = model.state_dict()")
    assert [each.shape for each in pair.pull("state").values()][:2] == [(16, 6), (16,)]


def test_progress_and_the_timeline_show_a_loop(pair, capsys, tmp_path):
    loop = """
for _ in (bar := hvdnb.progress(hvdnb.shard(DataLoader(x[0], 4)))):
    time.sleep(0.05 * r); train(model, optimizer, steps_of(optimizer) + 1)
    bar.log(loss=model(x[0]).sum() * 0 + 7)
hvdnb.once(lambda: r)"""
    pair.run(MODELS["ddp"])
    pair._session.run_cell(Cell(loop, "Cell", timeline=tmp_path / "timeline.json"))
    said = capsys.readouterr()
    assert "step 3/3  loss 7" in said.err and "Warning" not in said.err
    events = json.loads((tmp_path / "timeline.json").read_text())["traceEvents"]
    assert {"allreduce", "waiting", "loop"} <= {event["name"] for event in events}


@pytest.mark.parametrize("per_trial", [1, 2])
def test_a_trial_trains_ddp_on_its_group_as_one_process_would(trio, per_trial):
    def trial(steps):
        model = DDP(make())
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        train(
            model, optimizer, abs(steps), lambda at: 1 / (steps > 0 or hvd.rank() or at == "before")
        )
        return dist.get_world_size(), distance(model, optimizer) < 1e-5

    trio.run(MODELS["ddp"])
    results = [record.result for record in trio.sweep(trial, {"steps": [2, -3, 4, 5]}, per_trial)]
    assert results == [(per_trial, True), None, (per_trial, True), (per_trial, True)]
    (outside,) = trio.sweep(lambda n: train(model, optimizer, n), {"n": [1]}, per_trial)
    assert "made for other ranks" in outside.error
    trio.run("train(model, optimizer, 3)")
    assert_as_one_process(trio, steps=3)


@pytest.mark.parametrize(
    "dataset",
    [
        "torch.utils.data.random_split(range(99), [80, 19], torch.Generator().manual_seed(r))[0]",
        "hvdnb.shard(TensorDataset(torch.arange(12)))",
        "TensorDataset(torch.arange(12) + r)",
    ],
)
def test_datasets_that_differ_between_the_ranks_are_refused(pair, dataset):
    with pytest.raises(hvdnb.CellError, match="hold different datasets"):
        pair.run(f"hvdnb.shard(DataLoader({dataset}, 3))")
