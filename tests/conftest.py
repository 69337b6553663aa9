import pytest
import trio.testing
from hypothesis import settings

from tests.support.stack import Stack
from tests.support.valkey import running_valkey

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


@pytest.fixture
def valkey():
    with running_valkey() as server:
        yield server


@pytest.fixture(params=["sqlite", pytest.param("valkey", marks=pytest.mark.real)])
def store_settings(request):
    return {"valkey": request.getfixturevalue("valkey").url} if request.param == "valkey" else {}


@pytest.fixture
def stack_on_each_store(nursery, tmp_path, store_settings):
    return Stack(nursery, tmp_path, **store_settings)
