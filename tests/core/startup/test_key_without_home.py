"""The key of a user whose home cannot be written."""

import os
import pwd
import stat

import pytest
import trio

from nexus_collectives import all_reduce
from nexus_trio import Config, ConfigError, open_world
from nexus_trio._security import key
from nexus_trio._security.key import cluster_key
from support import KEY

FOLDER = f"nexus-trio-{os.geteuid()}"


@pytest.fixture(autouse=True)
def places(tmp_path, monkeypatch):
    """Stand-ins for /dev/shm and the temporary folder."""
    places = [tmp_path / "shm", tmp_path / "tmp"]
    for place in places:
        place.mkdir()
    monkeypatch.setattr(key, "_HOST_KEY_PLACES", [place.as_posix for place in places])
    monkeypatch.setenv("XDG_CONFIG_HOME", os.devnull)
    return places


async def test_ranks_on_one_host_meet_with_a_key_that_no_other_user_can_read(places, free_address):
    async def main(rank):
        async with open_world(Config(rendezvous=free_address, size=2, rank=rank)) as comm:
            assert await all_reduce(comm, 1) == 2

    async with trio.open_nursery() as nursery:
        nursery.start_soon(main, 0)
        nursery.start_soon(main, 1)
    modes = [stat.S_IMODE(path.stat().st_mode) for path in sorted(places[0].rglob("*"))]
    assert modes == [0o700, 0o600]


def test_a_user_without_any_home_gets_no_folder_called_tilde(places, tmp_path, monkeypatch):
    monkeypatch.delenv("XDG_CONFIG_HOME")
    monkeypatch.delenv("HOME", raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    monkeypatch.chdir(tmp_path)
    assert cluster_key(Config()) == (places[0] / FOLDER / "key").read_text().strip()
    assert sorted(tmp_path.iterdir()) == places


@pytest.mark.parametrize("fault", ["open to others", "a link", "another user's"])
def test_a_folder_that_someone_else_may_have_prepared_is_not_used(places, monkeypatch, fault):
    user = os.geteuid() + (fault == "another user's")
    monkeypatch.setattr(os, "geteuid", lambda: user)
    folder = places[0] / f"nexus-trio-{user}"
    prepared = places[0] / "elsewhere" if fault == "a link" else folder
    prepared.mkdir()
    prepared.chmod(0o777 if fault == "open to others" else 0o700)
    (prepared / "key").write_text(KEY)
    (prepared / "key").chmod(0o600)
    if fault == "a link":
        folder.symlink_to(prepared)
    places[1].rmdir()
    with pytest.raises(ConfigError, match="Set NEXUS_TRIO_KEY"):
        cluster_key(Config())


def test_the_temporary_folder_serves_where_there_is_no_dev_shm(places):
    places[0].rmdir()
    assert cluster_key(Config()) == (places[1] / FOLDER / "key").read_text().strip()


def test_a_key_file_that_is_there_but_unusable_is_not_passed_over(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    (tmp_path / "nexus-trio" / "key").mkdir(parents=True)
    with pytest.raises(ConfigError, match="cannot be used"):
        cluster_key(Config())
