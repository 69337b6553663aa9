"""`tokenferry deploy alerts`."""

import re
from typing import Annotated

from cyclopts import Parameter

from tokenferry.cli.deploy.rendering import show
from tokenferry.runtime.settings import UsageError
from tokenferry.turn.failure import Kind


def alerts(
    *, job: Annotated[str, Parameter(help="The relays' job_name in Prometheus.")] = "tokenferry"
) -> None:
    """Print alert rules for Prometheus."""
    if not re.fullmatch(r"[\w./:-]{1,128}", job := job.strip(), re.ASCII):
        raise UsageError("--job: use up to 128 letters, digits and any of _ . / : -")
    failures = "|".join(kind for kind in Kind if kind.status >= 500)
    show("alerts.yml", job=job, failures=failures)
