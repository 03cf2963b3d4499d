"""Starts Python programs by forking a server that has already done their imports.

A new interpreter takes most of a second to import a rank's modules, and several with PyTorch. A
fork takes milliseconds. `fork_server.py` is the other end: it gives the fork the environment,
folder, streams, namespaces and random seeds that a new interpreter would have had.

The server forks twice and the process in the middle exits. The kernel gives an orphan to its
nearest ancestor that is a "subreaper", which is whoever asked. So the program is a true child, and
its pid, signals and exit status need no translation.

Forks still differ from new interpreters. Modules are loaded before the program asks for them,
numpy and PyTorch compute on one thread, and these are the server's: the hash seed, the addresses of
libraries, the resource limits and the command line that `ps` shows. A test that is about any of
them passes `fresh=True` to `Processes`.
"""

import ctypes
import inspect
import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

from support import ROOT

PYTHONPATH = f"{ROOT / 'tests'}:{ROOT / 'tests/support/site'}"

_PR_SET_CHILD_SUBREAPER = 36
_IMPORTS_TORCH = re.compile(r"^\s*(import|from) (support\.)?torch", re.MULTILINE)
_AT_IMPORT = dict(os.environ)
_FOLLOWED = ("PYTHONPATH", "PYTHONUNBUFFERED")  # The server sees to these itself.
# What `Popen` is given when it is asked for nothing that a fork lacks.
_PLAIN = {"shell": False, "pass_fds": (), "umask": -1} | dict.fromkeys(
    ["executable", "preexec_fn", "uid", "gid", "gids"]
)


class Server:
    """The asking end of a fork server, which lives for as long as `channel` is open."""

    def __init__(self, channel, pid):
        self._channel = channel
        self.pid = pid
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, [1, 0, 0, 0]))

    @classmethod
    def start(cls, kind):
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        command = [sys.executable, "-P", Path(__file__).with_name("fork_server.py"), kind]
        # Threads do not survive a fork, so the numerical libraries must start none.
        env = {"PYTHONPATH": PYTHONPATH, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        with theirs:
            as_stdin = [(os.POSIX_SPAWN_DUP2, theirs.fileno(), 0)]
            pid = os.posix_spawn(sys.executable, command, os.environ | env, file_actions=as_stdin)
        return cls(ours, pid)

    def fork(self, request, streams):
        """Returns the pid of a new child of this process, once it is set up."""
        reader, writer = os.pipe()
        with open(reader) as answer:
            with open(writer):
                socket.send_fds(self._channel, [json.dumps(request).encode()], [writer, *streams])
            if not (pid := answer.read()):
                raise OSError(f"the fork server could not start {request['argv']}")
        return int(pid)

    def close(self):
        self._channel.close()
        os.waitpid(self.pid, 0)


_execute_as_usual = subprocess.Popen._execute_child
servers = {}  # By what they have imported: "ranks" or "torch". Each is started at its first use.


class Popen(subprocess.Popen):
    """Forks where the command is a Python program, and starts any other as usual."""

    # The one step of `subprocess.Popen` that differs: its pipes are made, and it needs a pid.
    def _execute_child(self, *arguments):
        given = inspect.signature(_execute_as_usual).bind(self, *arguments).arguments
        env = dict(os.environ if given["env"] is None else given["env"])
        is_plain = all(given[name] == value for name, value in _PLAIN.items())
        if not (is_plain and _starts_as_the_server_did(env) and (request := _parse(given["args"]))):
            _execute_as_usual(self, *arguments)
            return
        request |= {
            "env": env,
            "cwd": os.path.abspath(given["cwd"] or "."),
            "new_session": given["start_new_session"],
            "process_group": given["process_group"],
        }
        if (kind := _kind_for(request)) not in servers:
            servers[kind] = Server.start(kind)
        names = ["p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite"]
        streams = [given["p2cread"], given["c2pwrite"], given["errwrite"]]
        self.pid = servers[kind].fork(request, [n if x < 0 else x for n, x in enumerate(streams)])
        self._child_created = True
        self._close_pipe_fds(*(given[name] for name in names))


def _parse(command):
    """Understands `[nsenter OPTIONS] python [-P] [-u] [-c | -m | --] PROGRAM ARGUMENTS`."""
    words = [*map(os.fspath, command)] if isinstance(command, list | tuple) else []
    namespaces, flags = [], []
    if words[:2] == ["nsenter", "--wd=."]:
        del words[:2]
        while words[0].startswith(("--net=", "--uts=", "--mount=")):
            namespaces.append(words.pop(0).partition("=")[2])
    if len(words) < 2 or words.pop(0) != sys.executable:
        return None
    while words[0] in ("-P", "-u"):
        flags.append(words.pop(0))
    how = words.pop(0) if words[0].startswith("-") else "--"
    if how not in ("-c", "-m", "--"):
        return None
    return {"namespaces": namespaces, "flags": flags, "how": how, "argv": words}


def _starts_as_the_server_did(env):
    """False if `env` has something new for the dynamic linker, or for Python's own start-up."""
    changed = (name for name in env if env[name] != _AT_IMPORT.get(name) and name not in _FOLLOWED)
    if any(name.startswith(("PYTHON", "LD_")) for name in changed):
        return False
    return env.get("PYTHONPATH", "").startswith(PYTHONPATH)  # So no module is overridden.


def _kind_for(request):
    """A launcher gets the imports of its ranks, so every script in the command counts."""
    if gpu := request["env"].get("TEST_GPU"):  # A real GPU's driver must be loaded after the fork.
        return "torch" if gpu == "torch-on-cpu" else "ranks"
    argv = request["argv"]
    scripts = [Path(request["cwd"], each) for each in argv if each.endswith(".py")]
    sources = [argv[0], *(each.read_text() for each in scripts if each.is_file())]
    has_torch = argv[0].startswith("torch.") or any(map(_IMPORTS_TORCH.search, sources))
    return "torch" if has_torch else "ranks"
