"""`tokenferry usage`."""

from typing import Annotated, Literal

from cyclopts import Parameter

from tokenferry.cli.common import on_store, print_json, print_table
from tokenferry.cli.keys import with_store
from tokenferry.relay.settings import RelaySettings
from tokenferry.relay.store.base import Store
from tokenferry.relay.usage.report import as_csv, columns, open_report, report


@with_store
def usage(
    settings: RelaySettings,
    *,
    by: Annotated[
        list[str] | None,
        Parameter(help="key, model, worker or day, or several with commas.", negative_iterable=()),
    ] = None,
    days: Annotated[int | None, Parameter(help="Only so many days back, today included.")] = None,
    format: Annotated[
        Literal["table", "json", "csv"], Parameter(help="How to print it.")
    ] = "table",
) -> None:
    """Report requests, tokens, seconds, characters and pictures. Days are UTC."""
    groups = by or ["key"]

    async def print_csv(store: Store) -> None:
        async with open_report(store, groups, days) as next_page:
            print(as_csv(columns(groups), []), end="")
            while page := await next_page():
                print(as_csv(columns(groups), page, with_header=False), end="")

    if format == "csv":  # a page at a time, so that a report of any size needs little memory
        on_store(settings, print_csv)
        return
    rows = on_store(settings, lambda store: report(store, groups, days))
    header = columns(groups)
    if format == "json":
        print_json(rows)
    else:
        print_table("", header, ([row[name] for name in header] for row in rows))
