"""The files under results/. A row that is measured again replaces its old self; others stay."""

import json
import os
import platform
import subprocess
import time
from typing import Any

import psutil

from benchmarks import chart, report
from benchmarks.peers import VERSIONS
from benchmarks.processes import RESULTS, ROOT
from benchmarks.rows import ROWS

_JSON = RESULTS / "results.json"


def setting() -> str:
    describe = ["git", "describe", "--always", "--dirty"]
    commit = subprocess.run(describe, cwd=ROOT, capture_output=True, text=True).stdout.strip()
    peers = ", ".join(f"{name} {version}" for name, version in VERSIONS.items())
    return (
        f"{time.strftime('%Y-%m-%d %H:%M UTC', time.gmtime())}, commit {commit or 'unknown'}; "
        f"{os.cpu_count()} {platform.machine()} cores, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB; "
        f"Python {platform.python_version()}, {peers}"
    )


def _load() -> dict[str, Any]:
    return json.loads(_JSON.read_text()) if _JSON.exists() else {}


def save(name: str, result: dict[str, Any]) -> None:
    known = _load() | {name: result}
    results = {each: known[each] for each in ROWS if each in known}
    _JSON.write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n")
    sections = (report.markdown(ROWS[each], results[each]) for each in results)
    (RESULTS / "results.md").write_text("\n".join(["# Benchmark results\n", *sections]))
    chart.draw(results, RESULTS / "results.png")
