import pytest

from hvdnb.client.scaling import Run, Study, _resized
from hvdnb.config.spec import ClusterSpec
from hvdnb.placement.layout import Placement


def test_efficiency_is_relative_to_the_smallest_size():
    study = Study([Run(2, 9.0, 100.0, False), Run(8, 5.0, 300.0, True)], threads=1)
    assert [study.efficiency(run) for run in study.runs] == [1, 0.75]
    assert "At 8 workers there are more workers than cores" in study.as_text()


def test_without_samples_the_cells_time_counts():
    study = Study([Run(1, 8.0, 100.0, False), Run(4, 4.0, None, False)], threads=1)
    assert study.efficiency(study.runs[1]) == 0.5 and "whole cell" in study.as_text()


@pytest.mark.parametrize(
    ("options", "size", "expected"),
    [
        ({"nodes": 4}, 3, {"nodes": 2}),
        ({"hosts": "a,b,c,d"}, 2, {"per_node": 2}),
        ({"gpus": "1,3"}, 1, {"gpus": (1,)}),
    ],
)
def test_a_smaller_size_keeps_each_workers_share(options, size, expected):
    largest = [Placement(rank, f"n{rank // 2}", rank % 2, [0], 0, None, 6) for rank in range(8)]
    resized = _resized(ClusterSpec.from_options(options), size, largest)
    assert resized == {"workers": size, "threads": 6, **expected}
