"""The program that `forking.py` starts. It imports, and then forks for each request on its stdin.

`serve` returns only in a fork. That runs its program from the top level of this file, so it ends
as any program does: Python prints the traceback, joins threads, and calls the `atexit` handlers.
"""

import atexit
import builtins
import ctypes
import gc
import importlib.util
import io
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import time
import types

import numpy as np
import sitecustomize
import trio

from support import forking
from support.transports import scan_for_plugins_once

RANKS = """
    nexus_trio nexus_trio._cli.main nexus_trio._security.certificate
    nexus_collectives nexus_elastic.training
    nexus_transports.quic._aioquic nexus_transports.shm nexus_transports.tcp
    email.parser encodings.idna multiprocessing.popen_fork numpy.testing pytest
    support.crew support.every_collective support.processes
"""
if importlib.util.find_spec("qh3"):
    RANKS += " nexus_transports.quic._qh3"
IMPORTS = {"ranks": RANKS, "torch": f"{RANKS} ml_dtypes torch._dynamo torch.distributed.run"}
LIBC = ctypes.CDLL(None, use_errno=True)
LAUNCHERS = ("nexus_trio", "torch.distributed.run")


def serve(channel):
    """Returns the request, in a fork that is set up for it. Exits when the channel is closed."""
    # A signal to the whole process group, such as Ctrl-C, is not meant for the server.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    while True:
        message, descriptors, _, _ = socket.recv_fds(channel, 2**18, 4)
        if not message:
            os._exit(0)
        if (middle := os.fork()) == 0:
            middle = os.getpid()
            if os.fork() == 0:
                break
            os._exit(0)
        os.waitpid(middle, 0)
        for each in descriptors:
            os.close(each)

    channel.close()
    request = json.loads(message)
    answer, *streams = descriptors
    with open(answer, "w") as pipe:
        set_up_process(request, streams)
        set_up_python(request)
        while os.getppid() == middle:  # Until the asker has adopted this process.
            time.sleep(0.001)
        pipe.write(str(os.getpid()))
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return request


def set_up_process(request, streams):
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    for path in request["namespaces"]:
        with open(path) as namespace:
            if LIBC.setns(namespace.fileno(), 0):
                raise OSError(ctypes.get_errno(), f"cannot enter {path}")
    if request["new_session"]:
        os.setsid()
    if request["process_group"] >= 0:
        os.setpgid(0, request["process_group"])
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])


def set_up_python(request):
    unbuffered = "-u" in request["flags"] or bool(os.environ.get("PYTHONUNBUFFERED"))
    sys.stdin = sys.__stdin__ = open(0, closefd=False)  # noqa: SIM115
    sys.stdout = sys.__stdout__ = output(1, sys.stdout, unbuffered)
    sys.stderr = sys.__stderr__ = output(2, sys.stderr, unbuffered)

    sys.path[:] = [*os.environ["PYTHONPATH"].split(":"), *STANDARD_PATH]
    importlib.reload(sitecustomize)
    if "tempfile" in sys.modules:
        sys.modules["tempfile"].tempdir = None  # It remembers TMPDIR.

    # The `random` module takes a new seed after a fork by itself.
    np.random.seed()
    trio._core._run._r.seed()
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()


def output(number, old, unbuffered):
    return io.TextIOWrapper(
        open(number, "wb", buffering=0 if unbuffered else -1, closefd=False),
        old.encoding,
        old.errors,
        line_buffering=not unbuffered and (number == 2 or os.isatty(number)),
        write_through=unbuffered,
    )


def serve_launchers_too(request):
    """A launcher must be the ancestor of its server, so it forks one before it does anything."""
    if request["how"] != "-m" or request["argv"][0] not in LAUNCHERS:
        return request
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    if (pid := os.fork()) == 0:
        ours.close()
        return serve_launchers_too(serve(theirs))
    theirs.close()
    forking.servers.update(dict.fromkeys(IMPORTS, forking.Server(ours, pid)))
    subprocess.Popen._execute_child = forking.Popen._execute_child
    return request


def load(request):
    """Does what Python does with its command line. Returns a function and its arguments."""
    how, (program, *arguments) = request["how"], request["argv"]
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__builtins__ = builtins
    sys.argv = [program if how == "--" else how, *arguments]
    if "-P" not in request["flags"]:
        folders = {"-c": "", "-m": os.getcwd(), "--": os.path.dirname(os.path.realpath(program))}
        sys.path.insert(0, folders[how])
    if how == "-m":
        if not hasattr(sys.modules.get(program), "__path__"):
            sys.modules.pop(program, None)  # It is about to be run as `__main__`.
        return runpy._run_module_as_main, program
    if how == "-c":
        return exec, compile(program, "<string>", "exec"), vars(main)
    main.__file__ = os.path.abspath(program)
    with open(program, "rb") as source:
        return exec, compile(source.read(), main.__file__, "exec"), vars(main)


def preload(names):
    """Imports, and has forks exit without taking all that apart, which would be their main cost.

    What a program imports or creates by itself is cleaned up as usual.
    """
    modules = {}

    @atexit.register  # The first handler to be registered is the last to run.
    def hide_modules():
        for name in modules.keys() - {"__main__", "builtins", "sys"}:
            sys.modules.pop(name, None)

    for name in names:
        module = importlib.import_module(name)
        for each in getattr(module, "__all__", ()):  # Some names load at their first use.
            getattr(module, each)
    modules.update(sys.modules)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(modules))  # So that they are never freed.
    LIBC.on_exit(LIBC._exit, None)  # It runs before the destructors of the libraries loaded so far.


if __name__ == "__main__":
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))  # Whatever pytest has inherited from its shell.
    STANDARD_PATH = [each for each in sys.path if each not in forking.PYTHONPATH.split(":")]
    preload(IMPORTS[sys.argv[1]].split())
    scan_for_plugins_once()
    gc.freeze()  # Or a fork's first full collection would copy every page.
    function, *arguments = load(serve_launchers_too(serve(socket.socket(fileno=os.dup(0)))))
    try:
        function(*arguments)
    except BaseException as error:
        error.__traceback__ = error.__traceback__.tb_next  # This frame is not the program's.
        raise
