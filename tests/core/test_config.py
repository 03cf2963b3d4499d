import math
import warnings

import attrs
import pytest

from nexus_trio import Config, ConfigError
from nexus_trio._config import setting_sources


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
    ],
)
def test_variables_are_parsed(monkeypatch, field, text, value):
    monkeypatch.setenv(f"NEXUS_TRIO_{field.upper()}", text)
    assert getattr(Config(), field) == value


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("size", 0),
        ("size", 2.5),
        ("rank", -1),
        ("timeout", 0),
        ("timeout", math.nan),
        ("stall_timeout", "5 minutes"),
        ("unreachable_timeout", True),
        ("max_unread", "1.5 heaps"),
        ("max_unread", 2**64),
        ("transports", "shm,,tcp"),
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
