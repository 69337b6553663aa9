import pytest
import trio.testing
from hypothesis import settings

from tests.support.stack import Stack

pytest_plugins = ["tests.support.real"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def stack(nursery, tmp_path):
    return Stack(nursery, tmp_path)


@pytest.fixture
def clock():
    """Runs at the real pace, for the sockets' sake, and jumps over the waits."""
    return trio.testing.MockClock(rate=1)
