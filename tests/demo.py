#!/usr/bin/env python3
"""Try nightly.py without a PyTorch clone or GitHub.

A real torch wheel becomes a local repository and a nightly index with two builds. The real
`checkout` and `pull` run against them, and the tree is left for you to play in.
"""

import argparse
import re
import shlex
import sys
import tempfile
from pathlib import Path

import environment


def heading(text):
    print(f"\n== {text}", flush=True)


def demonstrate(wheel, folder):
    from standins.real import RealUpstream
    from standins.world import TOOL, World

    world = World(folder, real_index=True)
    world.env.pop("UV_CACHE_DIR")

    def nightly(*arguments):
        heading(f"nightly.py {' '.join(arguments)}")
        if clone.start(*arguments, stdout=None, stderr=None).wait():
            sys.exit("The demo failed.")

    heading(f"Making a repository and an index out of {wheel.name}")
    upstream = RealUpstream(world, wheel)
    clone = world.clone(upstream, "pytorch")
    upstream.publish(19)
    nightly(
        "checkout",
        "-b",
        "demo",
        *([] if upstream.variant == "cpu" else [f"--{'cuda' if 'cu' in upstream.variant else 'rocm'}"]),
    )
    heading("Editing torch/__init__.py, and committing")
    edit = "\n\ndef hello():\n    return f'Hello from {__file__}: {ones(2) + 1}'\n"
    clone.commit({"torch/__init__.py": (clone / "torch/__init__.py").read_bytes() + edit.encode()}, "Say hello")
    print(clone.python("import torch; print(torch.hello())"))
    heading("A day later, there is a new nightly")
    upstream.publish(20)
    nightly("pull")
    print(clone.python("import torch; print(torch.__version__, torch.hello())"))
    world.close()
    heading("The tree is yours. The index is gone, so add --offline where a command would read it")
    print(f"cd {shlex.quote(str(clone.path))}\nsource venv/bin/activate")
    print(f"export NIGHTLY_CACHE_DIR={shlex.quote(str(world.cache))}\n{shlex.quote(str(TOOL))} status")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("torch", nargs="?", default="2.13.0", help="a version that pip can get, or a wheel's path")
    parser.add_argument("--dir", type=Path, help="an empty folder to work in (default: a new temporary one)")
    arguments = parser.parse_args()
    if arguments.dir and arguments.dir.exists() and any(arguments.dir.iterdir()):
        parser.error(f"{arguments.dir} is not empty")
    if not Path(arguments.torch).is_file() and not re.fullmatch(r"\d[\w.+]*", arguments.torch):
        parser.error(f"{arguments.torch} is neither a file nor a version")
    environment.enter()
    from standins.real import download

    heading(f"Getting torch {arguments.torch}")
    wheel = Path(arguments.torch) if Path(arguments.torch).is_file() else download(f"torch=={arguments.torch}")
    demonstrate(wheel, arguments.dir or tempfile.mkdtemp(prefix="nightly-demo-"))


if __name__ == "__main__":
    main()
