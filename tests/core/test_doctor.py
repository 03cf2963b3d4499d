"""``nexus-trio doctor``, and jobs on a host where faulty plugins are installed."""

import re

import pytest

from nexus_trio import Config
from nexus_trio._cli.doctor.probe import Finding, run_trials
from support import KEY, one_sided
from support.processes import PYTHONPATH

PLUGINS = """
import os, signal, time
import nexus_trio
from contextlib import asynccontextmanager
from support.transports import UnixTransport

class Future(UnixTransport):
    api_version = 2

class NoCard(UnixTransport):
    def __init__(self, config):
        print("looking for a card")
        raise nexus_trio.TransportUnavailable("no card is fitted")

class Picky(UnixTransport):
    def __init__(self, config):
        raise nexus_trio.ConfigError("set NEXUS_TRIO_PICKY_CARD")

class Mute(UnixTransport):
    connect = None

class Unreachable(UnixTransport):
    def connect(self, address):
        raise OSError("no route")

class Crashes(UnixTransport):
    def __init__(self, config):
        os.kill(os.getpid(), signal.SIGKILL)

class Hangs(UnixTransport):
    def __init__(self, config):
        time.sleep(600)

class Corrupts(UnixTransport):
    @asynccontextmanager
    async def connect(self, address):
        async with super().connect(address) as stream:
            send_all = stream.send_all
            async def corrupt(data):
                if len(data) > 100_000:
                    data[50_000] ^= 1
                await send_all(data)
            stream.send_all = corrupt
            yield stream
"""


@pytest.fixture
def install(tmp_path):
    """Returns the variables with which processes find the entry points that it is given."""

    def install(**entries):
        (tmp_path / "faulty.py").write_text(PLUGINS)
        (tmp_path / "exits.py").write_text("raise SystemExit('no licence')")
        (info := tmp_path / "faulty-1.dist-info").mkdir()
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: faulty\nVersion: 1\n")
        lines = [f"{name} = {target}" for name, target in entries.items()]
        (info / "entry_points.txt").write_text("\n".join(["[nexus_trio.transports]", *lines]))
        return {"PYTHONPATH": f"{PYTHONPATH}:{tmp_path}"}

    return install


def rows(result):
    """Both tables, by their first column."""
    found = re.findall(r"(?m)^  (\S+) +(\S+) +(.*)$", result.stdout)
    return {name: (value, note) for name, value, note in found}


def test_it_shows_each_setting_with_its_source_and_never_the_key(processes):
    env = {"NEXUS_TRIO_KEY": KEY, "NEXUS_TRIO_TIMEOUT": "45", "NEXUS_TRIO_TIMEOUTS": "1"}
    result = processes.command("doctor", env=env)
    assert (result.returncode, result.stderr) == (0, "")
    found = rows(result)
    assert found["timeout"] == ("45", "NEXUS_TRIO_TIMEOUT")
    assert found["topology"] == ("full_mesh", "default")
    assert found["key"] == ("(secret)", "NEXUS_TRIO_KEY")
    assert KEY not in result.stdout
    assert "Did you mean NEXUS_TRIO_TIMEOUT?" in result.stdout
    assert found["shm"][0] == found["tcp"][0] == "works"
    assert "A job here can use: shm, tcp" in result.stdout


def test_the_self_test_stays_away_from_the_jobs_own_addresses(processes, free_address):
    env = {f"NEXUS_TRIO_{name}": free_address for name in ("RENDEZVOUS", "LISTEN", "ADVERTISE")}
    env |= {"NEXUS_TRIO_SIZE": "8", "NEXUS_TRIO_RANK": "5"}
    result = processes.command("doctor", "--transports", "tcp", env=env)
    assert result.returncode == 0, result.stderr
    assert rows(result)["rank"] == ("5", "NEXUS_TRIO_RANK")
    assert rows(result)["transports"] == ("tcp", "--transports")


def test_each_faulty_plugin_has_its_reason_and_stops_no_other(processes, install):
    faults = {
        "missing": ("nowhere:Transport", "broken", r"faulty 1 \(nowhere:.*No module named"),
        "exits": ("exits:Transport", "broken", "cannot be imported: SystemExit: no licence"),
        "future": ("faulty:Future", "broken", "api_version is 2, and this nexus-trio needs 1"),
        "shm": ("faulty:Future", "broken", r"faulty 1 .* and nexus-trio .* claim that name"),
        "nocard": ("faulty:NoCard", "unavailable", "^no card is fitted$"),
        "picky": ("faulty:Picky", "misconfigured", "NEXUS_TRIO_PICKY_CARD"),
        "mute": ("faulty:Mute", "broken", "no method `connect`"),
        "unreachable": ("faulty:Unreachable", "broken", "self-test failed: .*no route"),
        "crashes": ("faulty:Crashes", "broken", "killed by SIGKILL"),
        "corrupts": ("faulty:Corrupts", "broken", "wrong bytes"),
        "sound": (
            "support.transports:UnixTransport",
            "works",
            "from faulty 1; used only if it is named",
        ),
    }
    env = install(**{name: fault[0] for name, fault in faults.items()})
    result = processes.command("doctor", env=env)
    assert result.returncode == 0, result.stderr
    found = rows(result)
    for name, (_, verdict, reason) in faults.items():
        assert found[name][0] == verdict, name
        assert re.search(reason, found[name][1])
    assert "A job here can use: tcp" in result.stdout


def test_a_job_warns_of_a_name_that_is_used_twice_and_goes_on(processes, install):
    async def main():
        async with open_world() as comm:  # noqa: F821
            print(comm.stats()[1 - comm.rank].transport)

    env = install(
        shm="support.transports:UnixTransport", missing="nowhere:Transport", future="faulty:Future"
    )
    job = processes.check(2, main, env=env)
    assert sorted(job.stdout.splitlines()) == ["[0] tcp", "[1] tcp"]
    assert re.search(r"'shm' is skipped: faulty 1 .* claim that name", job.stderr)


def test_it_fails_when_a_transport_that_was_named_does(processes, install):
    env = install(nocard="faulty:NoCard") | {"NEXUS_TRIO_TRANSPORTS": "nocard,absent,tcp"}
    result = processes.command("doctor", env=env)
    assert result.returncode == 1
    assert "'nocard' cannot be used: no card is fitted" in result.stderr
    assert "'absent' cannot be used: no installed package provides it" in result.stderr
    assert rows(result)["tcp"][0] == "works"


def test_it_fails_when_no_default_transport_works(processes, install):
    rivals = {name: f"nowhere:{name}" for name in ("cuda_ipc", "shm", "tcp", "quic")}
    result = processes.command("doctor", env=install(**rivals))
    assert result.returncode == 1
    assert "none of the default transports works" in result.stderr


def test_a_self_test_that_hangs_is_ended(processes, install):
    env = install(hangs="faulty:Hangs")
    result = processes.command("doctor", "--transports=hangs", "--seconds=1", env=env)
    assert result.returncode == 1
    assert "had not ended after 1 s" in result.stderr


@pytest.mark.parametrize(
    ("plugin", "situation"),
    [
        ("AcceptorWaitsItsTurn", "only rank 0 sends"),
        ("DialerWaitsItsTurn", "only rank 1 sends"),
        ("LateAcceptorStarves", "rank 0 reads late"),
        ("LateDialerStarves", "rank 1 reads late"),
    ],
)
async def test_a_fault_that_traffic_both_ways_hides_is_found(mock_clock, plugin, situation):
    mock_clock.rate, mock_clock.autojump_threshold = 0, 0.01
    finding = await run_trials(Config(transports=[getattr(one_sided, plugin)]), 3)
    assert finding == Finding("broken", f"data had not arrived after 1 s when {situation}")


def test_a_bad_setting_is_named_but_a_bad_key_is_not_shown(processes):
    result = processes.command("doctor", env={"NEXUS_TRIO_KEY": "too-short"})
    assert result.returncode == 1
    assert "NEXUS_TRIO_KEY is not valid" in result.stderr
    assert "too-short" not in result.stdout + result.stderr


def test_it_fails_on_a_key_file_that_the_job_would_refuse(processes, tmp_path, free_address):
    (tmp_path / "nexus-trio").mkdir()
    (key := tmp_path / "nexus-trio" / "key").write_text(KEY)
    key.chmod(0o644)
    env = {"XDG_CONFIG_HOME": str(tmp_path), "NEXUS_TRIO_RENDEZVOUS": free_address}
    result = processes.command("doctor", "--transports=tcp", env=env)
    assert result.returncode == 1
    assert "chmod 600" in result.stderr
