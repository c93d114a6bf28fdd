"""The quick run of `random_graphs.py`."""

import pytest

from random_graphs import check


@pytest.mark.parametrize("seed", range(24))
def test_a_random_graph_matches_its_twin(seed):
    check(seed, inductor=seed == 0)
