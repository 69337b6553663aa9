"""A wanted model as the admin API, the page and the commands show it."""

from collections import defaultdict
from typing import Final, Literal

from msgspec import Struct

from tokenferry.relay.placement.plan import Host, Situation
from tokenferry.relay.store.records import Wanted

_NAMES_SHOWN: Final = 3


class HolderView(Struct):
    #: The worker's id in `/admin/status`. None while it is not connected.
    id: str | None
    name: str
    state: Literal["waiting", "pulling", "ready", "away", "failed"]
    #: Bytes. The total is 0 until the pull has begun, and may grow during it.
    completed: int = 0
    total: int = 0
    #: Why it failed. If it is ready, why it could not be brought up to date.
    error: str | None = None

    @property
    def busy(self) -> bool:
        return self.state in ("waiting", "pulling")


class WantedView(Struct):
    name: str
    replicas: int
    #: How many workers serve it now.
    ready: int
    #: A sentence on why it has too few workers. None if it has enough, or enough are pulling it.
    short: str | None
    holders: list[HolderView]
    #: The id of the client key that pulled it. None if it is the operator's.
    key: str | None = None

    @property
    def busy(self) -> bool:
        return any(holder.busy for holder in self.holders)


def view_of(wanted: Wanted, situation: Situation) -> WantedView:
    hosts, serving = situation.hosts, situation.serving()

    def worker_id(id: str) -> str | None:
        return hosts[id].worker_id if id in hosts else None

    holders = {
        id: _holder(host, wanted)
        for id, host in serving.items()
        if id in wanted.chosen or host.has(wanted)
    }
    lacking = wanted.replicas - len(holders)
    reasons: defaultdict[str, list[str]] = defaultdict(list)
    for id, replica in wanted.chosen.items():
        if id not in holders:
            holders[id] = HolderView(worker_id(id), replica.worker, "away")
            awaited = situation.awaits(id, replica)
            reasons["away, and still awaited" if awaited else "away"].append(replica.worker)
    for id, failed in wanted.failed.items():
        if id not in holders:
            holders[id] = HolderView(worker_id(id), failed.worker, "failed", error=failed.problem)
            reasons[failed.problem].append(failed.worker)
    for id, host in hosts.items():
        if lacking > 0 and id not in holders and (obstacle := host.obstacle(wanted)):
            reasons[obstacle].append(host.name)
    ready = sum(host.has(wanted) for host in serving.values())
    short = _shortfall(lacking, reasons) if lacking > 0 else None
    listed = sorted(holders.values(), key=lambda holder: holder.name)
    return WantedView(wanted.name, wanted.replicas, ready, short, listed, wanted.key)


def _holder(host: Host, wanted: Wanted) -> HolderView:
    who = host.worker_id, host.name
    if answer := host.answer_to(wanted):
        return HolderView(*who, answer.state, answer.completed, answer.total, answer.problem)
    if host.id in wanted.chosen and host.holdings and host.holdings.active:
        return HolderView(*who, "waiting")
    size = host.offered.get(wanted.id, 0)
    return HolderView(*who, "ready", size, size)


def _shortfall(lacking: int, reasons: dict[str, list[str]]) -> str:
    def some(names: list[str]) -> str:
        more = f" and {len(names) - _NAMES_SHOWN} more" * (len(names) > _NAMES_SHOWN)
        return ", ".join(sorted(names)[:_NAMES_SHOWN]) + more

    why = "; ".join(f"{reason} ({some(names)})" for reason, names in reasons.items())
    return f"It lacks {lacking} worker{'s' * (lacking > 1)}: {why or 'no other is connected'}."
