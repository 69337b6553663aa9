import pytest


@pytest.fixture
def stack(stack_on_each_store):
    """Every test here runs on SQLite and on Valkey."""
    return stack_on_each_store
