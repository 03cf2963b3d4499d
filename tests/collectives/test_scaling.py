"""benchmarks/scaling.py, and so each collective's claim to its steps and bytes."""

import numpy as np
import pytest

from nexus_collectives._layout import Layout
from support import ROOT
from support.processes import finish

SCRIPT = ROOT / "benchmarks" / "scaling.py"


def test_the_claims_hold_on_a_full_mesh(processes):
    result = finish(processes.start(SCRIPT, "--ranks", 4, 16, "--topology", "full_mesh"))
    assert result.returncode == 0, result.stderr


def test_the_claims_hold_on_a_hypercube_with_the_counts_in_the_docs(processes):
    result = finish(processes.start(SCRIPT, "--ranks", 4, 16))
    assert result.returncode == 0, result.stderr
    page = (ROOT / "docs" / "scaling.md").read_text()
    assert [line for line in result.stdout.splitlines() if line not in page] == []


def test_a_false_claim_is_caught(processes):
    script = processes.folder / "scaling.py"
    script.write_text(SCRIPT.read_text().replace('"ring", "2(p - 1)"', '"ring", "p - 1"'))
    result = finish(processes.start(script, "--ranks", 4))
    assert result.returncode == 1
    assert result.stderr == "`all_reduce`, `ring` on 4 ranks: 6 steps, but p - 1 is 3\n"


@pytest.mark.parametrize("large", [[128] * 8, [256] * 7, [2**16] * 3 + [256], [2**32] + [256] * 3])
def test_a_layout_has_room_for_the_longest_shapes(large):
    array = np.empty([*large, *[0] * (64 - len(large))], np.int8)
    layout = Layout.of(array, array)
    assert Layout.decode(layout.encode()) == layout
    with pytest.raises(ValueError, match="too big"):
        np.empty([*large, 256, 0], np.int8)
