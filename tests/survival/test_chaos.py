"""A short, seeded run of the chaos benchmark, on real processes."""

import asyncio
from itertools import islice

import pytest

from benchmarks.survival import chaos
from benchmarks.survival.clients import READERS, Stream
from benchmarks.survival.engine import tokens_after


@pytest.mark.slow
def test_every_stream_is_exact_while_workers_are_killed_frozen_and_restarted():
    # More streams than three workers hold, so that every victim is serving some.
    plan = chaos.Plan(workers=4, slots=8, at_once=28, tokens_per_second=30, blow_every=1.5, seed=4)
    plan.max_seconds = 120

    def enough(report):
        return len(report.blows) >= 5

    report = asyncio.run(chaos.run(plan, enough))
    assert report.faults == []
    assert {blow.kind for blow in report.blows} == {"kill", "freeze", "restart"}
    assert {stream.dialect for stream in report.streams} == set(READERS)
    assert report.pauses("kill")
    assert report.pauses("freeze")


def test_the_judge_sees_a_repeat_a_gap_a_missing_end_and_a_second_id():
    tokens = list(islice(tokens_after("Why?"), 12))
    begun = "".join(tokens[:5])

    def fault(text, count=12, ids="a"):
        return Stream("chat", "Why?", 12, text, ids=set(ids), tokens=count).fault

    def continued_from(prefill):
        return begun + "".join(islice(tokens_after("Why?", prefill), 7))

    assert fault(continued_from(begun)) is None
    assert all(fault(continued_from(prefill)) for prefill in ("", begun[:-1], begun + " "))
    assert fault("".join(tokens), count=None)
    assert fault("".join(tokens), ids="ab")
