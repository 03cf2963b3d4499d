import pytest

# For a test of sockets or settings, in a module whose other tests run on each library.
on_one_library = pytest.mark.parametrize("quic_library", ["aioquic"], indirect=True)
