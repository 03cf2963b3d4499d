import pytest


def exhaustive(*values):
    """A case of a parametrized test that `.ci/run` runs, and plain `make test` leaves out."""
    return pytest.param(*values, marks=pytest.mark.exhaustive)
