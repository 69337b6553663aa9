import pytest

from tests.scheduler.kit import Scene


@pytest.fixture
def scene():
    return Scene()
