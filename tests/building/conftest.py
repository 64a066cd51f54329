import pytest

from standins import native


@pytest.fixture
def dev(clone, upstream):
    """A tree whose libraries are compiled from its own sources."""
    native.publish(upstream, 19)
    clone.run("checkout", "-b", "work", "--no-verify")
    return clone


@pytest.fixture
def dev_with(clone, upstream):
    """Makes such a tree, with more text at the end of some sources."""

    def make(more):
        native.publish(upstream, 19, more=tuple(more.items()))
        clone.run("checkout", "-b", "work", "--no-verify")
        return clone

    return make
