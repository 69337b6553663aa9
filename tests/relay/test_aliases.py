"""Every module path and public name of commit 40d64f9 still imports.

`public_names.txt` lists them. This file writes that list when it is run on a source tree:
`python tests/relay/test_aliases.py OLD/src > tests/relay/public_names.txt`.
"""

import ast
import importlib
import subprocess
import sys
from pathlib import Path

import pytest

LISTED = [line.split() for line in Path(__file__).with_name("public_names.txt").open()]


@pytest.mark.parametrize("row", LISTED, ids=lambda row: row[0])
def test_an_old_module_has_its_names(row):
    module = importlib.import_module(row[0])
    assert [name for name in row[1:] if not hasattr(module, name)] == []


def test_the_list_is_whole():
    assert len(LISTED) > 200


def test_an_old_name_is_the_new_object_and_patching_it_has_effect(monkeypatch):
    old = importlib.import_module("tokenferry.relay.flight.outlets")
    new = importlib.import_module("tokenferry.relay.requests.replies")
    assert old.Outlet is new.ClientReply
    with monkeypatch.context() as patch:
        patch.setattr(old, "KEEP_ALIVE_SECONDS", 1)
        assert new.KEEP_ALIVE_SECONDS == 1
    assert new.KEEP_ALIVE_SECONDS == 15


def run(code):
    subprocess.run([sys.executable, "-c", code], check=True)


def test_each_way_to_import_works_and_leaves_the_new_package_alone():
    run(
        "import tokenferry.relay.web.routes.context as new, tokenferry.relay.web.routes as routes\n"
        "from tokenferry.relay.routes import context\n"
        "from tokenferry.relay.flight.job import *\n"
        "import tokenferry.relay.access.gate\n"
        "assert context.Call is new.Context and routes.context is new\n"
        "assert Job.__name__ == 'Attempt' and tokenferry.relay.access.gate.Gate"
    )


def test_what_never_existed_still_does_not():
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("tokenferry.relay.routes.absent")
    assert not hasattr(importlib.import_module("tokenferry.relay.fleet"), "absent")


def test_the_worker_imports_nothing_of_the_relay():
    run("import sys, tokenferry.worker.core; assert 'tokenferry.relay' not in sys.modules")


def public_names(source):
    for node in ast.parse(source).body:
        match node:
            case ast.Assign([ast.Name("__all__")], value):
                yield from ast.literal_eval(value)
            case (
                ast.ClassDef(name)
                | ast.FunctionDef(name)
                | ast.AsyncFunctionDef(name)
                | ast.Assign([ast.Name(name)])
                | ast.AnnAssign(ast.Name(name))
            ) if not name.startswith("_"):
                yield name


if __name__ == "__main__":
    for path in sorted(Path(sys.argv[1]).rglob("*.py")):
        dotted = ".".join(path.relative_to(sys.argv[1]).with_suffix("").parts)
        if path.stem != "__main__":
            print(dotted.removesuffix(".__init__"), *public_names(path.read_text()))
