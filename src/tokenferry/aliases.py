"""Keeps the module paths and public names of earlier releases importable."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any, Final

#: An old module, then the modules that now hold its names, and `Old=New` for each renamed one.
#: A package's row also covers its modules that have none. A module that is still there lists itself
#: first. Nothing is imported until an old path is.
ALIASES: Final = {
    "relay.access.addresses": "relay.addresses",
    "relay.access.door": "relay.workers.admission Door=WorkerAdmission Entry=WorkerAdmission",
    "relay.access.gate": "relay.access.authenticator Gate=Authenticator",
    "relay.access.manage": "relay.admin.manage",
    "relay.budget": "relay.requests.budget",
    "relay.cluster.guest": "relay.cluster.forwarded Guest=ForwardedRequest",
    "relay.cluster.messages": "relay.cluster.messages Entry=WorkerEntry Parcel=FrameBatch",
    "relay.cluster.post": "relay.cluster.pubsub Post=PubSub",
    "relay.fleet": "relay.workers.fleet Port=EngineHandle",
    "relay.flight": "relay.requests",
    "relay.flight.ask": "pipeline.request Ask=ClientRequest",
    "relay.flight.flight": "relay.requests.handler Flight=RequestHandler",
    "relay.flight.job": "relay.workers.attempt Job=Attempt",
    "relay.flight.outlets": "relay.requests.replies Outlet=ClientReply",
    "relay.flight.own_job": "relay.requests.local_attempt OwnJob=LocalAttempt",
    "relay.flight.retry": "pipeline.attempts pipeline.quarantine Retries=Attempts",
    "relay.flight.describe": "relay.web.routes.catalog",
    "relay.flight.transcript": "pipeline.transcript",
    "relay.flight.waiting": "relay.requests.waiting Waiting=SlotWait",
    "relay.orders": "relay.admin.orders",
    "relay.overview": "relay.admin.overview",
    "relay.pages": "relay.web.pages",
    "relay.routes": "relay.web.routes",
    "relay.routes.context": "relay.web.routes.context Call=RequestContext CALL_KEY=CONTEXT_KEY"
    " current_call=current_context",
    "relay.routing": "relay.workers.routing",
    "relay.server": "relay.hypercorn_patches",
    "relay.uberlama": "relay.workers.uberlama",
    "relay.uberlama.errand": "relay.workers.uberlama.job Errand=UberlamaJob",
    "relay.uberlama.line": "relay.workers.uberlama.channel Line=Channel",
    "relay.usage.books": "relay.usage.recorder Books=UsageRecorder",
    "relay.worker_link": "relay.workers.link",
}
_ROOT: Final = "tokenferry."


def _row(module: str) -> tuple[list[str], dict[str, str]]:
    """Where a module's names are now, and the renamed ones."""
    package, _, last = (old := module.removeprefix(_ROOT)).rpartition(".")
    words = ALIASES.get(old, "").split()
    if not words and package in ALIASES:
        words = [f"{ALIASES[package]}.{last}"]
    homes = [_ROOT + word for word in words if "=" not in word]
    return homes, dict(word.split("=") for word in words if "=" in word)


class _Alias(ModuleType):
    """Reads and writes go to a name's new home, so patching the old path still has its effect."""

    def _home(self, name: str) -> tuple[ModuleType, str] | None:
        homes, renamed = _row(self.__name__)
        name = renamed.get(name, name)
        for home in map(import_module, () if name.startswith("__") else homes):
            # A package's modules have aliases of their own.
            if name in vars(home) and f"{home.__name__}.{name}" not in sys.modules:
                return home, name
        return None

    def __getattr__(self, name: str) -> Any:
        if name == "__all__":
            homes, renamed = _row(self.__name__)
            return [*renamed, *(n for h in homes for n in vars(import_module(h)) if n[0] != "_")]
        if home := self._home(name):
            return getattr(*home)
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")

    def __setattr__(self, name: str, value: object) -> None:
        home, name = self._home(name) or (self, name)
        vars(home)[name] = value


class _Finder(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Sequence[str] | None, _: Any = None) -> ModuleSpec | None:
        if not name.startswith(_ROOT) or not (homes := _row(name)[0]):
            return None
        if homes[0] != name:
            import_module(homes[0])
            return ModuleSpec(name, self, is_package=True)
        if (spec := PathFinder.find_spec(name, path)) and spec.origin:
            spec.loader = _SourceWithAliases(name, spec.origin)
        return spec

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Alias(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


class _SourceWithAliases(SourceFileLoader):
    create_module = _Finder.create_module  # type: ignore[assignment]


def install() -> None:
    sys.meta_path.insert(0, _Finder())
