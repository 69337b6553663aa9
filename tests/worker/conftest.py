import os

import pytest

from tests.worker.kit import Screen


@pytest.fixture
def screen(capsys):
    return Screen(capsys)


@pytest.fixture(autouse=True)
def own_environment(monkeypatch, tmp_path):
    """The developer's pause switch and proxy must not reach these workers, or the SDKs.

    Downloads may need that proxy, so they belong in module fixtures, which are set up before this.
    """
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
