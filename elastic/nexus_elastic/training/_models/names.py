"""The names of a model's parts, which a checkpoint shares between a model and its wrappers."""

_WRAPPERS = (
    "_orig_mod",
    "_checkpoint_wrapped_module",
)  # torch.compile's, and checkpoint_wrapper's.


def unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)
