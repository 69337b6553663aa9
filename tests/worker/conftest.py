import os

import pytest

from tests.worker.kit import Screen


@pytest.fixture
def screen(capsys):
    return Screen(capsys)


@pytest.fixture(autouse=True)
def own_environment(monkeypatch, tmp_path, request):
    """The developer's pause switch and proxy must not reach these workers."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    if not request.node.get_closest_marker("real"):  # those may have things to download
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            monkeypatch.delenv(name)
