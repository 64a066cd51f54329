import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("standins")

from standins.forks import ForkServer  # noqa: E402
from standins.snapshots import Snapshot  # noqa: E402
from standins.wheels import TAG  # noqa: E402
from standins.world import World  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=300)
settings.load_profile("seeded")
# A shell starts a background job with Ctrl-C ignored, which the tool would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name in ("unit", "project", "commands"):
            item.add_marker("fast")


def pytest_runtest_setup(item):
    if item.get_closest_marker("posix") and os.name == "nt":
        pytest.skip("needs a POSIX shell or signals")
    if item.get_closest_marker("linux") and sys.platform != "linux":
        pytest.skip("needs Linux")


@pytest.fixture(scope="session")
def pythons():
    """The supported interpreters that are installed, by minor version."""
    homes = [Path.home() / ".pyenv/versions", Path(sys.base_prefix).parent]
    candidates = [path for home in homes for path in sorted(home.glob("3.1*/bin/python3"))]
    candidates += filter(None, (shutil.which(f"python3.{minor}") for minor in range(10, 20)))
    found = {sys.version_info.minor: Path(sys._base_executable)}
    for path in candidates:
        done = subprocess.run([path, "-c", "import sys, ensurepip; print(sys.version_info[1])"], capture_output=True)
        if done.returncode == 0:
            found.setdefault(int(done.stdout), Path(path))
    return found


@pytest.fixture
def other_python(pythons):
    """An interpreter of another version, and the tag of its wheels."""
    minor = max(pythons.keys() - {sys.version_info.minor}, default=None)
    if not minor:
        pytest.skip("needs a second Python")
    return pythons[minor], TAG.replace(f"cp3{sys.version_info.minor}", f"cp3{minor}")


@pytest.fixture(scope="session")
def uv_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("uv")


@pytest.fixture(scope="session")
def snapshots(tmp_path_factory):
    """The starting points of a test, built once in each worker."""
    world = World(tmp_path_factory.mktemp("world"))
    if sys.platform == "linux":
        world.forks = ForkServer(world.env)
    saved = {"world": Snapshot(world, tmp_path_factory.mktemp("empty"))}
    upstream = world.project("torch")
    saved["upstream"] = Snapshot(world, tmp_path_factory.mktemp("upstream"), upstream=upstream)
    clone = world.clone(upstream)
    upstream.publish(18)
    saved["clone"] = Snapshot(world, tmp_path_factory.mktemp("clone"), upstream=upstream, clone=clone)
    clone.run("checkout", "-b", "work")
    saved["tree"] = Snapshot(world, tmp_path_factory.mktemp("tree"), upstream=upstream, clone=clone)
    yield saved
    world.close()


@pytest.fixture
def restored(request, snapshots, tmp_path_factory):
    """The furthest starting point that the test asks for."""
    name = next(name for name in ("tree", "clone", "upstream", "world") if name in request.fixturenames)
    trash = tmp_path_factory.mktemp("trash")
    repos = snapshots[name].restore(trash)
    shutil.rmtree(trash, ignore_errors=True)
    return {"world": snapshots[name].world, **repos}


@pytest.fixture
def world(restored):
    """Servers and a home folder, with nothing published but the package `dep`."""
    return restored["world"]


@pytest.fixture
def upstream(restored):
    """pytorch/pytorch."""
    return restored["upstream"]


@pytest.fixture
def clone(restored):
    """A clone from before day 18, whose nightly is out."""
    return restored["clone"]


@pytest.fixture
def tree(restored):
    """That clone as a dev tree on the branch `work`, at day 18."""
    return restored["clone"]


@pytest.fixture
def real_world(tmp_path, uv_cache):
    """A world whose requirements come from the user's own package index."""
    world = World(tmp_path, uv_cache, real_index=True)
    yield world
    world.close()
    shutil.rmtree(tmp_path, ignore_errors=True)  # gigabytes


@pytest.fixture
def vision(world):
    """torchvision's upstream, with nothing published yet."""
    world.release("pillow", "1.0")
    return world.project("torchvision")
