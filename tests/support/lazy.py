"""PyTorch for a test module, imported when a test first uses it and not at collection.

Every worker collects every module, and the import takes seconds. conftest.py keeps the tests that
use PyTorch together, so that most workers never import it.
"""

import importlib


class _Module:
    def __init__(self, name):
        self._name = name

    def __getattr__(self, name):
        if name.startswith(("_", "pytest")):  # pytest asks these of everything in a test module.
            raise AttributeError(name)
        return getattr(importlib.import_module(self._name), name)


torch = _Module("torch")
nn = _Module("torch.nn")
lr_scheduler = _Module("torch.optim.lr_scheduler")
