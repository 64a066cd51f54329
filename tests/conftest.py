import os
import shutil

import pytest
from hypothesis import settings

from world import World

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=300)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("posix") and os.name == "nt":
        pytest.skip("needs a POSIX shell or signals")


@pytest.fixture(scope="session")
def uv_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("uv")


@pytest.fixture
def world(tmp_path, uv_cache):
    world = World(tmp_path, uv_cache)
    yield world
    world.close()


@pytest.fixture
def real_world(tmp_path, uv_cache):
    """A world whose requirements come from the user's own package index."""
    world = World(tmp_path, uv_cache, real_index=True)
    yield world
    world.close()
    shutil.rmtree(tmp_path, ignore_errors=True)  # gigabytes


@pytest.fixture
def upstream(world):
    return world.project("torch")


@pytest.fixture
def clone(world, upstream):
    """A clone from before day 18, whose nightly is out."""
    clone = world.clone(upstream)
    upstream.publish(18)
    return clone


@pytest.fixture
def tree(clone):
    """A dev tree on the branch `work`, at day 18."""
    clone.run("checkout", "-b", "work")
    return clone
