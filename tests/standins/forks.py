"""Runs `python -c CODE` or `python SCRIPT` in a fork of a Python that has imported nightly.py already.

Starting and importing are more than half of a run on a small repository. A fork is still a process of its own,
with the folder, the variables and the pipes that it is given, and it ends as any Python program does.
"""

import gc
import importlib
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PRELOADED = (
    *("nightly", "configparser", "csv", "email.parser", "html.parser", "netrc", "ssl", "urllib.request", "zipfile"),
    *("packaging.markers", "packaging.requirements", "packaging.tags", "pkgutil"),
)
READ_AT_START = ("PYTHON", "LANG", "LC_", "LD_", "TZ")  # a fork would not heed these variables
TIMEOUT = 900


def _read_at_start(env):
    return {name: value for name, value in env.items() if name.startswith(READ_AT_START)}


def _read_to_end(descriptor):
    with open(descriptor, encoding="utf-8") as pipe:
        return pipe.read()


class ForkServer:
    """It runs one program at a time. Linux only."""

    def __init__(self, env):
        self.env = dict(env)
        self.socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self.process = subprocess.Popen([sys.executable, __file__], stdin=theirs, env=env)

    def close(self):
        self.socket.close()
        self.process.wait()

    def suits(self, env):
        return _read_at_start(env) == _read_at_start(self.env)

    def run(self, arguments, cwd, env, start_new_session=False):
        """The arguments are Python's. Return the exit code, the output and the errors."""
        request = json.dumps([list(map(str, arguments)), str(cwd), env, start_new_session], default=os.fspath)
        readers, writers = zip(os.pipe(), os.pipe(), strict=True)
        socket.send_fds(self.socket, [request.encode()], writers)
        for writer in writers:
            os.close(writer)
        with ThreadPoolExecutor() as pool:
            texts = pool.map(_read_to_end, readers)
            code = int(self.socket.recv(16))
            return code, *texts


def _become(request, streams):
    arguments, cwd, env, start_new_session = json.loads(request)
    for number, stream in enumerate([os.open(os.devnull, os.O_RDONLY), *streams]):
        os.dup2(stream, number)
        os.close(stream)
    if start_new_session:
        os.setsid()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    signal.alarm(TIMEOUT)
    if arguments[0] == "-c":
        sys.argv = ["-c", *arguments[2:]]
        exec(arguments[1], {})
    else:
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")
    sys.exit()


def _serve():
    sys.path[0] = str(ROOT)
    for name in PRELOADED:
        importlib.import_module(name)
    gc.freeze()  # or each fork would copy all the memory, to collect garbage
    connection = socket.socket(fileno=0)
    while True:
        request, streams, _, _ = socket.recv_fds(connection, 1 << 20, 2)
        if not request:
            return
        child = os.fork()
        if child == 0:
            connection.detach()
            _become(request, streams)
        for stream in streams:
            os.close(stream)
        _, status = os.waitpid(child, 0)
        connection.send(str(os.waitstatus_to_exitcode(status)).encode())


if __name__ == "__main__":
    _serve()
