"""A slice of what `make differential` runs."""

import judge
import programs
import pytest
from support import long

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("seed", [*range(6), *map(long, range(6, 12))])
def test_a_program_is_equal_or_warned_of(clusters, seed, tmp_path):
    program = programs.draw(seed)
    verdict = judge.judge(program, clusters(program.workers), str(tmp_path))
    assert verdict.kind in judge.GOOD, (program, verdict.detail)
