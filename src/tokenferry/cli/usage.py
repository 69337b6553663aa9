"""`tokenferry usage`."""

from typing import Annotated, Literal

from cyclopts import Parameter

from tokenferry.cli.common import on_store, print_json, print_table
from tokenferry.cli.keys import with_store
from tokenferry.relay.settings import RelaySettings
from tokenferry.relay.usage.report import as_csv, columns, report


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
    """Report requests and tokens. Days are UTC."""
    groups = by or ["key"]
    rows = on_store(settings, lambda store: report(store, groups, days))
    header = columns(groups)
    if format == "json":
        print_json(rows)
    elif format == "csv":
        print(as_csv(header, rows), end="")
    else:
        print_table("", header, ([row[name] for name in header] for row in rows))
