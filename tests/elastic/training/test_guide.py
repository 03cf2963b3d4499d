"""The code in docs/training.md."""

import runpy

import pytest

from nexus_elastic.training import Async
from support.docs_code import write_files
from support.lazy import torch


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("managed", ()),
        ("cooperative", ()),
        ("overlapping", (Async(),)),
        ("with_an_average", ()),
        ("validated", ()),
    ],
)
async def test_each_loop_learns_the_sum(tmp_path, name, arguments):
    (script,) = write_files("training.md", tmp_path)
    state = await runpy.run_path(str(tmp_path / script))[name](*arguments)
    torch.testing.assert_close(state.params["weight"], torch.ones(1, 8), atol=0.01, rtol=0)
