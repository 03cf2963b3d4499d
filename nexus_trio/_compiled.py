"""The core's C module, which is built only where there is a compiler. Otherwise it is None."""

import importlib
import importlib.util
from typing import Any

_NAME = "nexus_trio._native"

native: Any = importlib.import_module(_NAME) if importlib.util.find_spec(_NAME) else None
