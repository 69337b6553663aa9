"""`tokenferry invite`."""

import sys
from typing import Annotated

from cyclopts import Parameter

from tokenferry.cli.common import TermFlags, changes, on_store
from tokenferry.cli.keys import Expires, with_store
from tokenferry.relay.admin import manage
from tokenferry.relay.settings import RelaySettings


@with_store
def invite(
    settings: RelaySettings,
    *,
    uses: Annotated[str, Parameter(help="How many people may use it.")] = "1",
    expires: Expires = "7d",
    client_only: Annotated[bool, Parameter(help="Give no worker key.", negative=())] = False,
    terms: TermFlags | None = None,
) -> None:
    """Print a link at which a volunteer gets a worker key, and a client key on these terms."""
    fields = changes(terms, uses=uses, expires=expires, client_only=client_only)
    secret = on_store(settings, lambda store: manage.add_invite(store, fields))[1]
    if not settings.public_url:
        print("`public_url` is not set, so put the relay's URL before this:", file=sys.stderr)
    print(f"{(settings.public_url or '').rstrip('/')}/join/{secret}")
