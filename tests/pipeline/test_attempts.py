"""The rules of retry and continuation."""

import pytest

from tests.pipeline.kit import DEMAND, FIRST_TOKEN, STALL, Run, seat
from tokenferry.dialects import anthropic
from tokenferry.pipeline.attempts import Broke, Conclude, CutShort, Ended, Fail, Queue, State
from tokenferry.pipeline.operation import COUNT, DESCRIBE
from tokenferry.turn.events import CallStart, Choice, Done, TextDelta, ThinkingDelta
from tokenferry.turn.failure import Failure, Kind

TOOLS = [{"type": "function", "function": {"name": "f"}}]


def attempts_made(kind, *events, tries=3, **more):
    run = Run(tries)
    while isinstance(run.attempt(kind, *events, **more), Queue):
        pass
    assert (run.action.failure.kind, run.machine.state) == (kind, State.ENDED)
    return run.machine.count


@pytest.mark.parametrize(
    ("kind", "events", "made"),
    [
        (Kind.ENGINE_ERROR, [], 3),
        (Kind.ENGINE_ERROR, [TextDelta("a")], 3),
        (Kind.TIMEOUT, [], 3),
        (Kind.WORKER_LOST, [], 3),
        (Kind.WORKER_LOST, [TextDelta("a")], 16),
        (Kind.WORKER_SILENT, [], 6),
        (Kind.DECLINED, [], 16),
        (Kind.ENGINE_DIED, [], 2),
        (Kind.BAD_REQUEST, [], 1),
        (Kind.UNAVAILABLE, [], 1),
    ],
)
def test_how_often_each_failure_is_tried(kind, events, made):
    assert attempts_made(kind, *events) == made


def test_an_engine_that_is_not_ready_uses_up_a_try():
    assert attempts_made(Kind.DECLINED, tries=1, retry_after=2) == 1


@pytest.mark.parametrize("kind", [Kind.BAD_REQUEST, Kind.ENGINE_DIED])
def test_an_untrusted_worker_cannot_blame_the_request(kind):
    assert attempts_made(kind, on=seat(trusted=False)) == 3


@pytest.mark.parametrize(("events", "crashes"), [([], True), ([TextDelta("a")], False)])
def test_only_deaths_before_any_token_condemn_a_request(events, crashes):
    run = Run()
    run.attempt(Kind.ENGINE_DIED, *events)
    run.attempt(Kind.ENGINE_DIED, *events)
    assert run.machine.crashes_engines is crashes


def test_what_the_client_has_not_seen_is_thrown_away():
    run, first = Run(), seat()
    queue = run.attempt(
        Kind.ENGINE_ERROR, CallStart("a", "f"), TextDelta("a"), on=first, seen=False
    )
    assert (queue.start_over, queue.demands, queue.avoid) == (True, [DEMAND], {first.engine.id})
    assert run.grant().continuation == ""


def test_what_the_client_has_seen_is_continued_within_the_limit():
    run = Run(max_tokens=10)
    queue = run.attempt(Kind.WORKER_LOST, TextDelta("a"), TextDelta("bc", 2))
    assert (queue.start_over, queue.demands[0].needs) == (False, {"generate", "prefill"})
    send = run.grant()
    assert (send.continuation, send.max_tokens) == ("abc", 7)


def test_after_thinking_alone_any_engine_will_do():
    assert Run().attempt(Kind.WORKER_LOST, ThinkingDelta("hm")).demands == [DEMAND]


@pytest.mark.parametrize(
    ("fields", "event"),
    [
        ({"tools": TOOLS}, CallStart("a", "f")),
        ({"n": 2}, Choice(1)),
        ({"tools": TOOLS, "tool_choice": "required"}, TextDelta("a")),
        ({"logprobs": True}, TextDelta("a")),
        ({"headers": {"x-tokenferry-continue": "no"}}, TextDelta("a")),
    ],
)
def test_what_cannot_be_continued_fails(fields, event):
    assert isinstance(Run(**fields).attempt(Kind.WORKER_LOST, event), Fail)


def test_an_answer_that_is_lost_at_its_limit_is_finished():
    assert Run(max_tokens=1).attempt(Kind.WORKER_LOST, TextDelta("a")) == Conclude(Done("length"))


@pytest.mark.parametrize(
    ("kind", "abilities", "awaited"),
    [
        (Kind.WORKER_LOST, ["generate", "prefill"], True),
        (Kind.WORKER_LOST, ["generate"], False),
        (Kind.ENGINE_ERROR, ["generate", "prefill"], False),
    ],
)
def test_an_engine_is_waited_for_if_it_may_return_and_could_continue(kind, abilities, awaited):
    queue = Run().attempt(kind, TextDelta("a"), on=seat(abilities=abilities))
    assert (queue.comeback is not None) is awaited


def test_a_seat_that_is_no_longer_trusted_enough_is_given_back():
    run = Run()
    queue = run.grant(seat(trusted=False), needs_trust=True)
    assert (queue.demands[0].trusted_only, run.machine.count) == (True, 0)


def test_only_an_untrusted_engine_has_a_token_ceiling():
    assert Run(max_tokens=10).grant(seat(trusted=False)).token_ceiling == 42
    assert Run(max_tokens=10).grant().token_ceiling == float("inf")


def test_each_silence_has_its_own_deadline():
    run = Run()
    run.now = 100
    run.grant()
    assert (run.machine.deadline(None), run.machine.deadline(103)) == (
        100 + FIRST_TOKEN,
        103 + STALL,
    )
    assert "no first token" in run.machine.timeout(None).message
    assert "stalled" in run.machine.timeout(103).message


def test_time_in_the_queue_comes_off_the_wait_that_an_engine_asked_for():
    run = Run()
    queue = run.attempt(Kind.ENGINE_BUSY, retry_after=5)
    run.now += 3
    assert run.step(Broke(queue.after)).failure.retry_after == 2


def test_a_count_is_estimated_where_no_engine_gives_one():
    counting = {"operation": COUNT, "dialect": anthropic.COUNT}
    estimate = Conclude(Done(), estimate=True)
    assert Run(**counting).attempt(Kind.BAD_REQUEST) == estimate
    assert Run(**counting).step(Broke(Failure(Kind.UNABLE, ""))) == estimate
    assert isinstance(Run(**counting).step(Broke(Failure(Kind.MODEL_NOT_FOUND, ""))), Fail)
    assert isinstance(Run(**counting).attempt(Kind.UNAVAILABLE), Fail)


def test_an_operation_that_is_not_retried_has_one_attempt():
    assert isinstance(Run(operation=DESCRIBE).attempt(Kind.WORKER_LOST), Fail)


def test_nothing_follows_an_ending():
    run = Run()
    run.grant()
    assert run.step(CutShort()) == Conclude(Done())
    for event in (Ended(), CutShort(), Broke(Failure(Kind.WORKER_LOST, ""))):
        assert (run.step(event), run.machine.state) == (None, State.ENDED)
