"""`tokenferry doctor`."""

import os
import sys

import trio

from tokenferry.cli.doctor.checks import Finding, examine
from tokenferry.cli.doctor.visitor import visiting
from tokenferry.cli.logins import saved_settings
from tokenferry.runtime.addresses import RELAY_PORT, Address, parse_url
from tokenferry.runtime.settings import PREFIX, UsageError
from tokenferry.runtime.terminal import printable


def doctor(url: str = "", *, key: str | None = None, ca_file: str | None = None) -> None:
    """Check a deployment from outside, and say what to fix.

    Parameters
    ----------
    url
        The relay's URL, as clients and workers are given it. Default: the saved login's.
    key
        A client key or a worker key. Default: TOKENFERRY_KEY, or the one saved for this relay.
    ca_file
        A private CA's certificate, to trust as well.
    """
    key = (key or os.environ.get(f"{PREFIX}KEY", "")).strip()
    saved = saved_settings(["client", "worker"], {"relay_url": url} | ({"key": key} if key else {}))
    url, key = saved.get("relay_url", url), saved.get("key", key)
    if not url:
        raise UsageError("give the relay's URL, or save it with `tokenferry login URL`")
    if not (key.isascii() and key.isprintable()):
        raise UsageError("--key holds a character that no key has; copy it again")
    if not trio.run(_run, parse_url(url, "the relay's URL", RELAY_PORT), key, ca_file):
        sys.exit(1)


async def _run(relay: Address, key: str, ca_file: str | None) -> bool:
    findings: list[Finding] = []

    def report(finding: Finding) -> None:
        findings.append(finding)
        # Some of it is the server's words, which must not steer the terminal.
        said = printable(finding.said)
        print(f"{finding.verdict:<5} {finding.check}: {said}", flush=True)
        if finding.fix:
            print(f"      {finding.fix}", flush=True)

    async with visiting(relay, key, ca_file) as visitor:
        await examine(visitor, report)
    return all(finding.verdict != "FAIL" for finding in findings)
