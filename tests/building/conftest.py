import pytest

from standins import native


@pytest.fixture
def dev(clone, upstream):
    """A tree whose libraries are compiled from its own sources."""
    native.publish(upstream, 19)
    clone.run("checkout", "-b", "work", "--no-verify")
    return clone
