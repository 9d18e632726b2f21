"""torch.distributed on the workers gives the results that its manual describes."""

import pytest
from support import listening
from torch_programs import assert_healthy

import hvdnb

OWN = "t = torch.tensor([r + 1., 10 * (r + 1)]); parts = [torch.zeros(2) for _ in range(n)]\n"
ALL = [[1, 10], [2, 20], [3, 30]]
CASES = {
    "all_reduce": ("dist.all_reduce(t); t.tolist()", [[6, 60]] * 3),
    "async": (
        "dist.all_reduce(t, dist.ReduceOp.AVG, async_op=True).get_future().wait()[0].tolist()",
        [[2, 20]] * 3,
    ),
    "strided": (
        "m = torch.stack([t, t]); dist.all_reduce(m[:, 1], dist.ReduceOp.MAX); m[1].tolist()",
        [[1, 30], [2, 30], [3, 30]],
    ),
    "bfloat16": ("t = t.bfloat16(); dist.all_reduce(t); t.tolist()", [[6, 60]] * 3),
    "scalar": (
        "t = torch.tensor(r + 2); dist.all_reduce(t, dist.ReduceOp.PRODUCT); int(t)",
        [24] * 3,
    ),
    "bool": ("t = t > 2; dist.all_reduce(t, dist.ReduceOp.MIN); t.tolist()", [[False, True]] * 3),
    "empty": ("t = t[:0]; dist.all_reduce(t); dist.broadcast(t, 1); t.tolist()", [[]] * 3),
    "sparse": (
        "t = torch.eye(3)[r].to_sparse(); dist.all_reduce(t); t.to_dense().tolist()",
        [[1, 1, 1]] * 3,
    ),
    "reduce": ("dist.reduce(t, 1); t.tolist()", [[1, 10], [6, 60], [3, 30]]),
    "broadcast": ("dist.broadcast(t.requires_grad_(), 2); t.tolist()", [[3, 30]] * 3),
    "all_gather": ("dist.all_gather(parts, t); torch.stack(parts).tolist()", [ALL] * 3),
    "ragged": (
        "parts = [torch.zeros(i) for i in range(n)]; dist.all_gather(parts, t[:r]); torch.cat(parts).tolist()",
        [[2, 3, 30]] * 3,
    ),
    "into_tensor": (
        "dist.all_gather_into_tensor(m := torch.zeros(n, 2), t); m.tolist()",
        [ALL] * 3,
    ),
    "gather": (
        "dist.gather(t, parts if r == 1 else None, 1); torch.stack(parts).sum().item()",
        [0, 66, 0],
    ),
    "scatter": (
        "dist.scatter(t, [t + i for i in range(n)] if r == 2 else None, 2); t.tolist()",
        [[3, 30], [4, 31], [5, 32]],
    ),
    "reduce_scatter": (
        "dist.reduce_scatter(t, [t * i for i in range(n)]); t.tolist()",
        [[0, 0], [6, 60], [12, 120]],
    ),
    "reduce_scatter_tensor": (
        "dist.reduce_scatter_tensor(t, torch.arange(6.) * r); t.tolist()",
        [[0, 3], [6, 9], [12, 15]],
    ),
    "all_to_all": (
        "dist.all_to_all_single(m := torch.zeros(3 * r), torch.arange(3.) + 10 * r, [r] * 3, [0, 1, 2]); m.tolist()",
        [[], [0, 10, 20], [1, 2, 11, 12, 21, 22]],
    ),
    "objects": (
        "dist.all_gather_object(parts, 'x' * r); dist.broadcast_object_list(one := [r], 1); parts + one",
        [["", "x", "xx", 1]] * 3,
    ),
    "functional": (
        "from torch.distributed import _functional_collectives as f; f.all_reduce(t, 'sum', dist.group.WORLD).tolist()",
        [[6, 60]] * 3,
    ),
    "ring": (
        "ops = [dist.P2POp(dist.isend, t, (r + 1) % n), dist.P2POp(dist.irecv, parts[0], (r - 1) % n)]\n"
        "[work.wait() for work in dist.batch_isend_irecv(ops)]; parts[0].tolist()",
        [ALL[2], ALL[0], ALL[1]],
    ),
    "any source": (
        "dist.send(t, 0) if r else sorted((dist.recv(t), t[1].item()) for _ in range(2))",
        [[(1, 20), (2, 30)], None, None],
    ),
    "subgroup": (
        "outer = dist.new_group([0, 2], backend='gloo')\n"
        "if r != 1: dist.all_reduce(t, group=outer); dist.broadcast(t, 2, outer)\nt.tolist()",
        [[4, 40], [2, 20], [4, 40]],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_collective_gives_its_result(trio, name):
    source, expected = CASES[name]
    assert trio.run(OWN + source) == expected


def test_a_tutorial_runs_twice_as_it_is_pasted(pair):
    tutorial = """
os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"] = "localhost", "12355"
dist.init_process_group("gloo", rank=int(os.environ["RANK"]), world_size=int(os.environ["WORLD_SIZE"]))
dist.monitored_barrier()
dist.destroy_process_group()
dist.get_rank(), hvd.local_rank(), os.environ["LOCAL_WORLD_SIZE"], torch.get_num_threads() == len(os.sched_getaffinity(0))"""
    assert pair.run(tutorial) == pair.run(tutorial) == [(0, 0, "2", True), (1, 1, "2", True)]
    with pytest.raises(hvdnb.CellError, match="given world_size=4, but here that is 2"):
        pair.run("dist.init_process_group('nccl', rank=r, world_size=4)")


def test_the_workers_load_no_tensorflow_and_stay_on_loopback(pair):
    assert pair.run("import sys; {'tensorflow', 'horovod'} & set(sys.modules)") == [set()] * 2
    assert {address for _, address, _ in listening(pair)} <= {"127.0.0.1", "::1"}


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (
            "dist.all_reduce(torch.ones(r + 1))",
            r"all_reduce\(1 x float32, SUM\), and rank 1 at all_reduce\(2 x",
        ),
        ("dist.broadcast(torch.ones(1), r)", r"src=0\), and rank 1 at broadcast"),
        ("dist.barrier() if r else dist.all_reduce(torch.ones(1))", "rank 1 at barrier"),
        ("dist.all_to_all_single(torch.ones(2), torch.ones(2 + 2 * r))", "do not fit together"),
        ("dist.send(torch.ones(3), 0) if r else dist.recv(torch.ones(2), 1)", "has been sent 3 x"),
        ("dist.all_gather([torch.ones(2)], torch.ones(2))", "each of the group's 2 ranks"),
        ("hvdnb.fit(None)", r"for Keras.*hvdnb\.shard\(loader\)"),
        ("hvd.allreduce", "Use torch.distributed"),
        ("torch.ones(1).cuda()", "These workers have no GPUs"),
    ],
)
def test_a_wrong_call_is_named_and_costs_nothing(pair, source, words):
    with pytest.raises(hvdnb.CellError, match=words):
        pair.run(source)
    assert_healthy(pair)


def test_a_failed_cell_leaves_no_message_for_the_next(pair):
    with pytest.raises(hvdnb.CellError, match="ZeroDivisionError"):
        pair.run("dist.send(torch.zeros(1), 0) if r else time.sleep(0.2) or 1 / 0")
    again = "t = torch.tensor([7. * r]); dist.send(t, 0) if r else dist.recv(t, 1); t.item()"
    assert pair.run(again) == [7, 7]
