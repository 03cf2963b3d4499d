import os
import stat
import tempfile

import pytest
import trio
from nexus_trio_unix import UnixTransport

from nexus_trio import Config, ConfigError
from nexus_trio.testing import TransportTests


@pytest.fixture(autouse=True)
def folder(monkeypatch):
    with tempfile.TemporaryDirectory() as folder:  # tmp_path can be too long for a socket's name.
        monkeypatch.setenv("NEXUS_TRIO_UNIX_FOLDER", folder)
        yield folder


class TestUnix(TransportTests):
    @pytest.fixture
    def transport(self):
        return "unix"


def test_the_socket_is_private_and_is_removed(folder):
    async def mode_while_listening():
        async with UnixTransport(Config()).listen("") as (address, _):
            assert address.startswith(folder)
            return stat.S_IMODE(os.stat(os.path.dirname(address)).st_mode)

    assert trio.run(mode_while_listening) == 0o700
    assert os.listdir(folder) == []


def test_a_missing_folder_is_a_config_error(folder, monkeypatch):
    monkeypatch.setenv("NEXUS_TRIO_UNIX_FOLDER", os.path.join(folder, "missing"))
    with pytest.raises(ConfigError, match="NEXUS_TRIO_UNIX_FOLDER"):
        UnixTransport(Config())
