import os

import pytest
from click.testing import CliRunner

from nexus_trio import Config
from nexus_trio._cli.main import main
from nexus_trio._security.key import cluster_key


@pytest.fixture
def key_file(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    return tmp_path / "nexus-trio" / "key"


def keygen(*options):
    return CliRunner().invoke(main, ["keygen", *options])


def test_keygen_writes_a_private_key_that_ranks_use_and_does_not_show_it(key_file):
    result = keygen()
    assert (result.exit_code, key_file.stat().st_mode & 0o777) == (0, 0o600)
    assert os.listdir(key_file.parent) == ["key"]
    assert cluster_key(Config()) == key_file.read_text().strip()
    assert str(key_file) in result.output
    assert cluster_key(Config()) not in result.output


def test_keygen_replaces_a_key_only_when_forced(key_file):
    old = cluster_key(Config())
    result = keygen()
    assert (result.exit_code, cluster_key(Config())) == (1, old)
    assert "--force" in result.output
    key_file.chmod(0o644)
    assert keygen("--force").exit_code == 0
    assert cluster_key(Config()) != old


def test_keygen_prints_a_new_key_each_time_and_writes_nothing(key_file):
    keys = {Config(key=keygen("--print").output.strip()).key for _ in range(2)}
    assert (len(keys), key_file.exists()) == (2, False)


def test_keygen_says_when_its_file_cannot_be_written_or_would_not_be_used(key_file, monkeypatch):
    key_file.parent.touch()
    result = keygen()
    assert (result.exit_code, "cannot be written" in result.output) == (1, True)
    key_file.parent.unlink()
    monkeypatch.setenv("NEXUS_TRIO_KEY", "k" * 16)
    assert "NEXUS_TRIO_KEY is set" in keygen().output
