import pytest
import soak_deaths
from soak import soak
from support import long

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("workers", [2, long(4)])
def test_a_short_soak(clusters, workers):
    *_, (counts, _) = soak(clusters(workers), cells=25, seed=workers)
    assert counts.total() == 25 and len(counts) >= 5


@pytest.mark.long
@pytest.mark.system
@pytest.mark.timeout(600)
def test_a_short_soak_of_deaths():
    assert len(soak_deaths.soak(events=6)) == 6
