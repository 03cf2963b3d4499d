"""Host files, and jobs that one command starts on three hosts through a real sshd."""

# ruff: noqa: F821 (The ranks' functions see the prelude of processes.py.)

import json
import os
import shutil
import signal
import subprocess

import psutil
import pytest

from nexus_trio import ConfigError
from nexus_trio._launcher.remote.hostfile import Host, read_hostfile
from support import wait_until
from support.forking import PYTHONPATH
from support.marks import exhaustive
from support.operating import require, train_on, trains_on
from support.processes import finish, is_running

SSHD = "/usr/sbin/sshd"


@pytest.mark.parametrize(
    "text",
    [
        "a slots=2\nme@b.example slots=1\n::1 slots=3\n",
        "\ufeff# Ours\r\n\r\n  a\tslots = 2  # two\r\nme@b.example\r\n[::1]:3",
        "a:2\rme@b.example:1\r::1\u00a0SLOTS=03 max-slots=8\r",
        "a\nme@b.example\nA\n::1\n[::1] slots=2\n",
    ],
)
def test_a_host_file_reads_alike_however_it_is_written(tmp_path, text):
    (path := tmp_path / "hosts").write_bytes(text.encode())
    assert read_hostfile(path) == [
        Host("a", None, 2),
        Host("b.example", "me"),
        Host("::1", None, 3),
    ]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (b"# none\n", "names no host"),
        (b"a\nb 4\n", "line 2 .* '4' is not understood"),
        (b"a b\n", "'b' is not understood"),
        (b"a,b\n", "is not a host"),
        (b"-oProxyCommand=x\n", "is not a host"),
        (b"-x@a\n", "is not a host"),
        (b"a;id\n", "is not a host"),
        (b"a slots=0\n", "1 or more"),
        (b"a:2.5\n", "1 or more"),
        (b"a:2222\n", "A port for ssh"),
        (b"a:22 slots=4\n", "two numbers"),
        (b"me@a\nyou@a\n", "has this host as me@a"),
        ("a\n".encode("utf-16"), "not in UTF-8"),
        pytest.param(b"#" * 2**21, "is no host file", id="large"),
    ],
)
def test_a_line_that_is_unclear_is_refused(tmp_path, text, words):
    (path := tmp_path / "hosts").write_bytes(text)
    with pytest.raises(ConfigError, match=words):
        read_hostfile(path)


def test_n_is_for_a_file_of_bare_names(tmp_path):
    (path := tmp_path / "hosts").write_text("a\nb\n")
    assert [each.slots for each in read_hostfile(path, 4)] == [4, 4]
    path.write_text("a\nb:1\n")
    with pytest.raises(ConfigError, match="so does -n"):
        read_hostfile(path, 4)


class Cluster:
    """Three hosts with sshd, known only to ssh's own settings, and a fourth from which to call."""

    def __init__(self, processes, hosts, operator):
        require(SSHD), require(shutil.which("ssh"))
        *self.hosts, self.caller = hosts.add(4)
        self.folder, self._operator, self._daemons = processes.folder, operator, []
        self.key = self.folder / "id"
        subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", self.key], check=True)
        os.makedirs("/run/sshd", exist_ok=True)
        names = "".join(f"Host node{n}\nHostName {x.address}\n" for n, x in enumerate(self.hosts))
        known = f"IdentityFile {self.key}\nUserKnownHostsFile {self.folder}/known\n"
        (self.folder / "ssh config").write_text(f"{known}{names}")
        keys = (f"{x.address} {self.key.with_suffix('.pub').read_text()}" for x in self.hosts)
        (self.folder / "known").write_text("".join(keys))
        (self.folder / "hosts").write_bytes(b"node0 slots=2\r\nroot@node1 # one\r\nnode2:1\r\n")

    def serve(self, *hosts, variables=""):
        settings = [f"HostKey={self.key}", f"AuthorizedKeysFile={self.key}.pub", "StrictModes=no"]
        settings += [
            "PidFile=none",
            f"SetEnv=HOME={self.folder} PYTHONPATH={variables}:{PYTHONPATH}",
        ]
        settings += ['ForceCommand=printf "A login script prints."; eval "$SSH_ORIGINAL_COMMAND"']
        for host in hosts or self.hosts:
            command = [*host.under, SSHD, "-De", "-f/dev/null", *(f"-o{each}" for each in settings)]
            self._daemons.append(daemon := subprocess.Popen(command, stderr=subprocess.PIPE))
            assert b"listening" in (line := daemon.stderr.readline()), line

    def start(self, command, *arguments):
        options = ["--hostfile", "hosts", "--ssh", "ssh -F 'ssh config'"]
        return self._operator.start(command, *options, *arguments, on=self.caller)

    def close(self):
        for daemon in self._daemons:
            with daemon:
                daemon.kill()


@pytest.fixture
def cluster(processes, hosts, operator):
    cluster = Cluster(processes, hosts, operator)
    yield cluster
    cluster.close()


def test_one_command_starts_all_hosts_with_the_arguments_as_typed(processes, operator, cluster):
    async def main():
        import json

        import psutil

        async with open_world() as comm:
            commands = " ".join(
                " ".join(x.info["cmdline"] or []) for x in psutil.process_iter(["cmdline"])
            )
            place = [comm.members[comm.rank].host, os.environ["RANK"], os.environ["LOCAL_RANK"]]
            given = [sys.argv[1:], os.environ["GREETING"], Config().key, Config().key in commands]
            print(json.dumps([*place, await all_reduce(comm, 1), *given]))

    cluster.serve()
    arguments = ["a b", "", "$HOME; `id` 'x' \"y\" \\", "*", "-n", "new\nline", "é\udcff"]
    job = finish(cluster.start("run", "-x", "GREETING=a $b", processes.script(main), *arguments))
    assert (job.returncode, job.stderr) == (0, "")
    lines = {line[:3]: json.loads(line[4:]) for line in job.stdout.splitlines()}
    assert lines == {
        f"[{rank}]": [
            f"host{host}",
            str(rank),
            str(local),
            4,
            arguments,
            "a $b",
            operator.key,
            False,
        ]
        for rank, (host, local) in enumerate([(0, 0), (0, 1), (1, 0), (2, 0)])
    }


def test_a_failure_is_reported_once_with_its_code(processes, cluster):
    async def main():
        async with open_world() as comm:
            if comm.rank == 3:
                os._exit(7)
            await barrier(comm)

    cluster.serve()
    job = finish(cluster.start("run", processes.script(main)))
    assert (
        job.returncode == 7 and job.stderr.count("the job failed, first on rank 3 (host host2") == 1
    )


def test_every_host_that_is_not_ready_is_named_and_nothing_starts(processes, cluster):
    (other := processes.folder / "other/nexus_trio-9.9.dist-info").mkdir(parents=True)
    (other / "METADATA").write_text("Name: nexus-trio\nVersion: 9.9\n")
    (script := processes.folder / "code/script.py").parent.mkdir()
    script.write_text("open('started', 'w')")
    good, bare, newer = cluster.hosts
    bare.run("mount", "--no-mtab", "-t", "tmpfs", "none", script.parent)
    cluster.serve(good, bare)
    refusal = finish(cluster.start("run", "code/script.py")).stderr
    assert "node2 cannot be reached by ssh" in refusal and "Connection refused" in refusal
    cluster.serve(newer, variables=other.parent)
    job = finish(cluster.start("run", "code/script.py"))
    assert job.returncode == 1 and "node0" not in job.stderr
    assert "root@node1 has no file code/script.py" in job.stderr
    assert "node2 has nexus-trio 9.9" in job.stderr
    assert (
        "node0 has no /nowhere" in finish(cluster.start("run", "--python=/nowhere", script)).stderr
    )
    assert not (processes.folder / "started").exists()


@pytest.mark.parametrize("end", ["Ctrl-C", "killed", "ssh dies", exhaustive("cable cut")])
def test_no_rank_is_left_and_the_run_is_saved(processes, hosts, operator, cluster, end):
    cluster.serve()
    options = {"save_path": "saved", "save_every": 10**9}
    job = cluster.start("run", processes.script(train_on, options))
    ranks = [x["pid"] for x in operator.status_when(trains_on(4), on=cluster.hosts[1])["ranks"]]
    launchers = [psutil.Process(pid).ppid() for pid in ranks]
    if end == "ssh dies":
        psutil.Process(job.pid).children()[1].kill()
    elif end == "cable cut":
        hosts.cut(cluster.caller)
    else:
        job.send_signal(signal.SIGINT if end == "Ctrl-C" else signal.SIGKILL)
    assert finish(job).returncode == {"Ctrl-C": 130, "killed": -9}.get(end, 1)
    wait_until(lambda: not any(map(is_running, ranks + launchers)), 90)
    assert list((processes.folder / "saved").glob("*.safetensors"))


def test_with_min_the_others_outlive_a_lost_connection(processes, operator, cluster):
    cluster.serve()
    job = cluster.start("run", "--min=2", processes.script(train_on, {}))
    operator.status_when(trains_on(4), on=cluster.hosts[1])
    (ssh,) = (each for each in psutil.Process(job.pid).children() if "node2" in each.cmdline())
    ssh.kill()
    operator.status_when(trains_on(3), on=cluster.hosts[1])
    operator.say("stop", on=cluster.hosts[0])
    assert (ended := finish(job)).returncode == 0 and "lost touch with node2" in ended.stderr


def test_doctor_tries_every_link_and_names_one_that_is_down(hosts, cluster):
    cluster.serve()
    report = finish(cluster.start("doctor"))
    rows = [line for line in report.stdout.splitlines() if "2 work, over tcp" in line]
    assert report.returncode == 0, report.stderr
    assert [row.split()[0] for row in rows] == ["host0", "host1", "host2"]
    assert all(row.endswith("answers") for row in rows)
    hosts.partition(cluster.hosts[1:2], cluster.hosts[2:])
    report = finish(cluster.start("doctor"))
    assert report.returncode == 1 and "Traceback" not in report.stderr
    assert "no transport connects launcher 2 (host host2" in report.stderr


def test_this_host_needs_no_ssh(processes, operator):
    (processes.folder / "hosts").write_text("localhost slots=2\n")
    (processes.folder / "ranks.py").write_text("import os; print(os.environ['RANK'])")
    output = operator.say("run", "--hostfile=hosts", "--ssh=false", "-m", "ranks")
    assert sorted(output.splitlines()) == ["[0] 0", "[1] 1"]
    assert "exclude each other" in operator.refusal("run", "--hostfile=hosts", "--hosts=2", "x")
