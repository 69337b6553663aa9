"""The admin page's fragment."""

import time
from typing import Final

from tokenferry.relay.access.caller import Caller
from tokenferry.relay.admin import manage
from tokenferry.relay.core import Relay
from tokenferry.relay.store.base import StoreError
from tokenferry.relay.store.records import Ban
from tokenferry.relay.web.pages.charts import charts
from tokenferry.relay.web.pages.rendering import render

_ROWS_SHOWN: Final = 200


async def fragment(relay: Relay, caller: Caller) -> str:
    overview, problems, now = await relay.overview(), relay.problems(), time.time()
    try:
        keys, bans = await manage.list_keys(relay.store), await relay.store.all(Ban)
        invites = await manage.list_invites(relay.store)
    except StoreError:  # the workers and requests matter most just when something is down
        keys, bans, invites = [], [], []
        problems.append("keys, invites and bans cannot be listed")
    return render(
        "admin_fragment.html",
        most=_ROWS_SHOWN,
        now=now,
        me=caller.id,
        problems=problems,
        overview=overview,
        charts=charts(overview.history),
        keys=sorted(keys, key=lambda key: (key.problem is not None, -key.created)),
        bans=sorted(bans, key=lambda ban: -ban.created),
        invites=[i for i in reversed(invites) if i["expires"] > now and i["used"] < i["uses"]],
        facts={"publicUrl": relay.settings.public_url},
    )
