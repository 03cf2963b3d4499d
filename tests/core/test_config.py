import math
import warnings
from datetime import timedelta

import attrs
import click
import pytest

from nexus_trio import Config, ConfigError
from nexus_trio._cli.run import run
from nexus_trio._config import installed
from nexus_trio._config.settings import setting_sources


def test_an_argument_beats_the_variable_which_beats_the_default(monkeypatch):
    assert (Config().timeout, Config().max_unread) == (600, 16 * 2**20)
    monkeypatch.setenv("NEXUS_TRIO_TIMEOUT", "5")
    assert (Config().timeout, Config(timeout=7).timeout) == (5, 7)
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        Config().timeout = 1


@pytest.mark.parametrize(
    ("field", "text", "value"),
    [
        ("rank", "0", 0),
        ("size", " 4 ", 4),
        ("size", "", None),
        ("timeout", "inf", math.inf),
        ("max_unread", "64 MiB", 64 * 2**20),
        ("max_unread", "2kb", 2000),
        ("transports", "tcp, shm", ("tcp", "shm")),
        ("rendezvous", "[::1]:80, node-1.example:81", "[::1]:80,node-1.example:81"),
        ("rendezvous", "quic://node:80", "quic://node:80"),
        ("listen", "0.0.0.0", "0.0.0.0"),
        ("advertise", "node, [::1]:80", "node,[::1]:80"),
        ("encrypt", "0", False),
        ("encrypt", "Yes", True),
        ("timeout", "10s", 10),
        ("timeout", "1e3", 1000),
        ("timeout", "500ms", 0.5),
        ("timeout", "1.5H", 5400),
        ("timeout", "1h 30m5s", 5405),
        ("timeout", "01:30:05", 5405),
        ("stall_timeout", "5 minutes", 300),
        ("unreachable_timeout", "5m", 300),
        ("max_unread", "0", 0),
        ("max_unread", "64Mi", 64 * 2**20),
        ("max_unread", "1.5GiB", 3 * 2**29),
        ("max_unread", "1.001 MB", 1_001_000),
        ("max_unread", "16e6", 16_000_000),
        ("max_unread", "1_000 bytes", 1000),
        ("transports", "TCP", ("tcp",)),
        ("transports", "CUDA-IPC Shm,,tcp,TCP,", ("cuda_ipc", "shm", "tcp")),
        ("topology", "full-mesh", "full_mesh"),
        ("topology", "Full Mesh", "full_mesh"),
        ("topology", "HyperCube", "hypercube"),
        ("topology", "k-regular: 4", "k_regular:4"),
        ("rendezvous", "QUIC://node:80,", "quic://node:80"),
        ("listen", "0.0.0.0:80,", "0.0.0.0:80"),
    ],
)
def test_variables_are_parsed(monkeypatch, field, text, value):
    monkeypatch.setenv(f"NEXUS_TRIO_{field.upper()}", text)
    assert getattr(Config(), field) == value


def test_arguments_take_the_same_forms_and_pythons_own():
    config = Config(size=" 4 ", timeout=timedelta(minutes=2), stall_timeout=" 5m ", max_unread=16e6)
    assert (config.size, config.timeout, config.stall_timeout) == (4, 120, 300)
    assert repr(config.max_unread) == "16000000"


def test_a_transport_whose_own_name_has_capitals_keeps_them(monkeypatch):
    monkeypatch.setattr(installed, "installed_transports", lambda: {"RoCE-v2": []})
    assert Config(transports="RoCE-v2").transports == ("RoCE-v2",)
    assert Config(transports="ROCE_V2").transports == ("RoCE-v2",)


@pytest.mark.parametrize(
    ("field", "text", "cause"),
    [
        ("max_unread", "64M", "64MiB, by 1024s, or 64MB"),
        ("max_unread", "1,024", "a comma may mark a fraction or thousands"),
        ("timeout", "1,5s", "a comma may mark a fraction or thousands"),
        ("timeout", "1:30", "1h30m or 1m30s"),
    ],
)
def test_an_ambiguous_value_is_refused_with_its_readings(field, text, cause):
    with pytest.raises(ConfigError, match=cause):
        Config(**{field: text})


@pytest.mark.parametrize(
    ("text", "seconds"), [("0", 0), ("2.5", 2.5), ("500ms", 0.5), ("-1s", None), ("nan", None)]
)
def test_the_grace_period_is_written_as_any_time_and_may_be_0(text, seconds):
    def parse():
        return run.make_context("run", ["-n1", f"--grace={text}", "script.py"]).params["grace"]

    if seconds is None:
        with pytest.raises(click.BadParameter, match="expected a time of 0 or more"):
            parse()
    else:
        assert parse() == seconds


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("size", 0),
        ("size", 2.5),
        ("rank", -1),
        ("timeout", 0),
        ("timeout", math.nan),
        ("timeout", "0s"),
        ("timeout", "-5m"),
        ("timeout", "1h30"),
        ("stall_timeout", "5 moons"),
        ("unreachable_timeout", True),
        ("max_unread", "1.5 heaps"),
        ("max_unread", 2**64),
        ("max_unread", 1.5),
        ("max_unread", "1e999"),
        ("max_unread", "-1MiB"),
        ("transports", ","),
        ("rendezvous", ","),
        ("listen", "a,b"),
        ("topology", "k_regular:-4"),
        ("rendezvous", "host"),
        ("rendezvous", "host:99999"),
        ("rendezvous", "::1:80"),
        ("rendezvous", "a..b:80"),
        ("rendezvous", "://host:80"),
        ("listen", "a b"),
        ("encrypt", "maybe"),
        ("topology", "k_regular:1"),
    ],
)
def test_a_bad_value_is_named_with_its_source(monkeypatch, field, value):
    with pytest.raises(ConfigError, match=f"Config.{field} = "):
        Config(**{field: value})
    monkeypatch.setenv(f"NEXUS_TRIO_{field.upper()}", str(value))
    with pytest.raises(ConfigError, match=f"NEXUS_TRIO_{field.upper()} = "):
        Config()


def test_the_rank_must_be_below_the_size():
    with pytest.raises(ConfigError, match="rank 2 does not exist in a world of size 2"):
        Config(rank=2, size=2)


def test_the_key_is_never_shown():
    assert "secret" not in repr(Config(key="secret" * 4))
    with pytest.raises(ConfigError, match="16 characters") as caught:
        Config(key="secret")
    assert "secret" not in str(caught.value)


def test_a_misspelt_variable_is_warned_about_but_a_transports_own_is_not(monkeypatch):
    monkeypatch.setenv("NEXUS_TRIO_TCP_ANYTHING", "1")
    monkeypatch.setenv("NEXUS_TRIO_TIMOUT", "1")
    with pytest.warns(UserWarning, match="TIMOUT.*Did you mean NEXUS_TRIO_TIMEOUT") as caught:
        Config()
    assert len(caught) == 1


def test_a_misspelt_variable_is_shown_once_however_many_configs_are_made(monkeypatch):
    monkeypatch.setenv("NEXUS_TRIO_TIMOUT", "1")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        attrs.evolve(Config(), timeout=1)
    assert len(caught) == 1


def test_every_setting_says_where_it_would_come_from(monkeypatch):
    monkeypatch.setenv("NEXUS_TRIO_SIZE", "2")
    monkeypatch.setenv("NEXUS_TRIO_RANK", " ")
    defaults = dict.fromkeys(attrs.fields_dict(Config), "default")
    assert setting_sources() == defaults | {"size": "NEXUS_TRIO_SIZE"}
