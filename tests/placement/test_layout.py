import os
import re
import subprocess
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from machines import layout, machine

from hvdnb import UsageError
from hvdnb.config.values import format_indices, parse_indices
from hvdnb.placement.claims import Claims, with_claims
from hvdnb.placement.gpus import Gpu
from hvdnb.placement.topology import Core, Topology
from hvdnb.toolchain import find_mpi


def cores(placements):
    return [format_indices(placement.cpus) for placement in placements]


@given(st.integers(1, 4), st.integers(1, 12), st.integers(1, 60))
def test_workers_get_whole_cores_of_their_own(sockets, cores, workers):
    total = sockets * cores
    placements = layout(machine(sockets, cores), workers=workers)
    assert [p.rank for p in placements] == list(range(workers))
    assert {cpu for p in placements for cpu in p.cpus} == set(range(2 * total))
    assert all(len(p.cpus) == 2 * p.threads for p in placements)
    if workers <= total:
        assert sum(len(p.cpus) for p in placements) == 2 * total
    if workers >= sockets:
        assert all({cpu % total // cores for cpu in p.cpus} == {p.numa} for p in placements)


def test_intels_reference_layouts():
    training, inference = (layout(machine(2, 20), per_socket=count) for count in (2, 4))
    assert cores(training) == ["0-9,40-49", "10-19,50-59", "20-29,60-69", "30-39,70-79"]
    assert cores(inference) == [f"{c}-{c + 4},{c + 40}-{c + 44}" for c in range(0, 40, 5)]
    assert [(p.numa, p.threads) for p in training] == [(0, 10)] * 2 + [(1, 10)] * 2
    assert [(p.numa, p.threads) for p in inference] == [(0, 5)] * 4 + [(1, 5)] * 4


@pytest.mark.parametrize(
    ("sockets", "count", "each"), [(2, 20, 2), (2, 20, 4), (4, 6, 3), (1, 8, 1)]
)
def test_open_mpis_mapper_agrees(sockets, count, each):
    mpi = find_mpi()
    command = [mpi.mpiexec, "--map-by", f"ppr:{each}:package:pe={count // each}"]
    synthetic = {"HWLOC_SYNTHETIC": f"package:{sockets} core:{count} pu:2"}
    shown = subprocess.run(
        [*command, "--display", "bindings", "--do-not-launch", "true"],
        env=os.environ | mpi.environment | synthetic,
        capture_output=True,
        text=True,
    )
    bound = re.findall(r"package\[(\d+)\]\[core:L?([\d,-]+)\]", shown.stdout + shown.stderr)
    ours = layout(machine(sockets, count), per_socket=each)
    assert [(int(socket), list(parse_indices(listed))) for socket, listed in bound] == [
        (placement.numa, placement.cpus[: placement.threads]) for placement in ours
    ]


def test_sub_numa_clusters_are_not_straddled():
    topology = Topology(tuple(Core(0, c // 6, (c,)) for c in range(12)))
    assert cores(layout(topology, per_socket=3)) == ["0-2", "3-5", "6-11"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {"h0": 4, "h1": 2}),
        ({"workers": 5}, {"h0": 4, "h1": 1}),
        ({"workers": 1}, {"h0": 1}),
        ({"per_node": 3}, {"h0": 3, "h1": 3}),
        ({"per_node": 3, "workers": 4}, {"h0": 3, "h1": 1}),
        ({"per_socket": 1}, {"h0": 2, "h1": 1}),
        ({"hosts": "a:2,me@b:3"}, {"a": 2, "b": 3}),
        ({"hosts": "a:2,b:3", "workers": 2}, {"a": 2}),
    ],
)
def test_each_host_is_shared_out_by_what_it_has(options, expected):
    placements = layout(machine(2, 8), machine(1, 4), **options)
    assert Counter(placement.host for placement in placements) == expected
    assert [p.local_rank for p in placements] == [r for n in expected.values() for r in range(n)]


def test_a_quota_limits_workers_and_threads():
    assert [p.threads for p in layout(machine(2, 20, quota=1))] == [1]
    assert [p.threads for p in layout(machine(2, 20, quota=7), workers=2)] == [3, 3]


@given(st.sets(st.integers(0, 15)), st.integers(1, 8), st.sampled_from([None, 1, 2]))
def test_busy_cores_are_used_only_when_the_free_ones_run_out(claimed, workers, threads):
    placements = layout(machine(2, 8, claimed=claimed), workers=workers, threads=threads)
    used = [cpu for placement in placements for cpu in placement.cpus if cpu < 16]
    free = set(range(16)) - claimed
    assert len(used) == len(set(used))
    assert set(used) <= free or len(free) < workers * (threads or 1)


def test_a_claim_is_seen_while_it_is_held():
    # Numbers that no real cluster on this machine claims.
    topology = Topology(
        tuple(Core(0, 0, (9000 + c,)) for c in range(30)), (Gpu("GPU-a"), Gpu("GPU-b"))
    )
    claims = Claims()
    claims.take(layout(topology, workers=1, threads=20), pinned=True)
    (second,) = layout(with_claims(topology), workers=1, threads=10)
    assert (cores([second]), second.gpu) == (["9020-9029"], "GPU-b")
    del claims
    assert with_claims(topology) == topology


def test_one_worker_per_gpu():
    def gpus(**options):
        return [p.gpu for p in layout(machine(1, 8, ("GPU-a", "GPU-b", "MIG-c")), **options)]

    assert gpus() == ["GPU-a", "GPU-b", "MIG-c"]
    assert gpus(gpus="0,2") == ["GPU-a", "MIG-c"]
    assert gpus(workers=1) == ["GPU-a"]
    assert gpus(workers=1, gpus="0,1") == ["GPU-a,GPU-b"]
    assert gpus(gpus="none", workers=4) == [None] * 4


def test_cores_come_from_the_gpus_numa_node():
    gpus = [Gpu("a", 1), Gpu("b", 0), Gpu("c", 1)]
    assert cores(layout(machine(2, 4, gpus))) == ["4-5,12-13", "0-3,8-11", "6-7,14-15"]
    # Unless the cpuset leaves none there.
    assert cores(layout(machine(2, 4, gpus), cpus="0-2")) == ["0", "1", "2"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"per_node": 2}, "h0: 2 workers need a GPU each.*--gpus none"),
        ({}, "h1: .* need a GPU each, and there are 0"),
        ({"gpus": "3"}, "no GPU 3"),
        ({"cpus": "7-9"}, "from 0-7"),
        ({"hosts": "a:1,b:1", "workers": 3}, "have 2 slots"),
    ],
)
def test_a_shortage_is_refused(options, words):
    with pytest.raises(UsageError, match=words):
        layout(machine(1, 4, ("GPU-a",)), machine(1, 4), **options)


@given(st.integers(1, 8), st.integers(1, 4), st.integers(0, 32))
def test_workers_share_as_few_gpus_as_per_gpu_allows(gpus, per_gpu, workers):
    host = machine(2, 16, [str(n) for n in range(gpus)])
    if workers > gpus * per_gpu:
        with pytest.raises(UsageError, match=f"--per-gpu {-(-workers // gpus)}, or"):
            layout(host, per_gpu=per_gpu, workers=workers)
        return
    placements = layout(host, per_gpu=per_gpu, workers=workers or None)
    users = Counter(placement.gpu for placement in placements)
    assert len(placements) == (workers or gpus * per_gpu) and max(users.values()) <= per_gpu
    assert len(users) == -(-len(placements) // per_gpu)


@pytest.mark.parametrize("options", [{}, {"gpus": "none"}])
def test_per_gpu_without_a_gpu_is_refused(options):
    with pytest.raises(UsageError, match="--per-gpu needs GPUs"):
        layout(machine(1, 2), per_gpu=2, **options)
