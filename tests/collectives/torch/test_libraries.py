"""The recipes in docs/pytorch.md train on the backend, and end on Gloo's weights."""

import pytest

from support.docs_code import write_files
from support.lazy import torch
from support.torch_ranks import ENV

ENDING = """
import torch, torch.distributed as dist
torch.save(model.state_dict(), f"{dist.get_backend()}{dist.get_rank()}.pt")
"""


@pytest.mark.parametrize("library", ["trainer", "accelerate", "lightning"])
def test_it_ends_on_gloos_weights(processes, library):
    write_files("pytorch.md", folder := processes.folder)
    recipe = (folder / f"with_{library}.py").read_text() + ENDING
    for backend in ("nexus", "gloo"):
        (folder / "script.py").write_text(recipe.replace('"nexus"', f'"{backend}"'))
        job = processes.command("run", "-n2", "script.py", env=ENV | {"HF_HUB_OFFLINE": "1"})
        assert job.returncode == 0, job.stderr
    first, *others = (torch.load(folder / f"{b}{n}.pt") for b in ("nexus", "gloo") for n in (0, 1))
    torch.testing.assert_close(others, [first] * 3, rtol=0, atol=0)
    assert next(iter(first.values())).mean() > 0.3  # It began near 0, and is on its way to 1.
