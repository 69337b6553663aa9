"""The ways of running the tests keep their promises."""

import re
import time
from pathlib import Path

import pytest
import trio

from tests.support.debian import PACKAGES, from_package
from tests.support.fast import CHOSEN

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "src" / "tokenferry"

#: Where under tests/ a package is tested. One that is not listed is tested with its parent, or in
#: the folder of its own name if it has no parent.
TESTED_IN = {
    "cli/deploy": "deploy/test_printing.py",
    "cli/doctor": "deploy/test_doctor.py",
    "dialects/mlx": "mlx/",
    "pipeline": "survival/test_failover.py",
    "relay/access": "access/",
    "relay/cluster": "cluster/test_cluster.py",
    "relay/pages": "pages/",
    "relay/store": "cli/test_commands.py",
    "relay/uberlama": "uberlama/",
    "relay/usage": "access/test_limits.py",
    "runtime": "cli/test_settings.py",
    "worker/children": "children/",
    "worker/engines": "engines/",
}


def place_of(package):
    if package in TESTED_IN:
        return TESTED_IN[package]
    parent = package.rpartition("/")[0]
    return place_of(parent) if parent else f"{package}/"


def test_the_fast_run_covers_every_package(pytestconfig):
    if pytestconfig.args_source != pytest.Config.ArgsSource.TESTPATHS:
        pytest.skip("only some of the tests were collected")
    packages = [path.parent.relative_to(SOURCE) for path in SOURCE.glob("*/**/__init__.py")]
    chosen = pytestconfig.stash[CHOSEN]
    uncovered = [
        package
        for package in map(Path.as_posix, packages)
        if not any(id.startswith(f"tests/{place_of(package)}") for id in chosen)
    ]
    assert packages
    assert not uncovered, "give each a quick test, or a line in TESTED_IN"


def test_ci_installs_every_debian_package():
    [pairs] = re.findall(r"(?s)for pair in (.*?); do", (ROOT / ".ci" / "run").read_text())
    assert set(pairs.split()) - {"\\"} == {
        f"{program}:{name}" for name, program in PACKAGES.items()
    }


def test_a_missing_debian_package_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(pytest.fail.Exception, match="apt-get install systemd"):
        from_package("systemd")


async def test_the_clock_counts_waits_and_jumps_but_not_stalls(clock):
    time.sleep(0.3)  # noqa: ASYNC251
    assert trio.current_time() < 0.2
    clock.jump(60)
    await trio.sleep(0.2)
    assert 60.2 <= trio.current_time() < 61
