"""Which engines may serve a request: abilities, context, trust and health."""

import pytest

from tests.scheduler.kit import FAILED, model, place
from tokenferry.scheduler import Demand, Outcome


@pytest.mark.parametrize("need", ["tools", "vision", "embed"])
def test_a_request_waits_for_an_able_engine_and_blocks_nobody(scene, need):
    scene.join("plain")
    scene.join("able", model("m", need))
    first, second = scene.ask("c", "m", need), scene.ask("c", "m", need)
    assert (place(first), place(second)) == ("able", None)
    assert scene.visit() == "plain"
    assert scene.end(first) == [second]


def test_needs_must_meet_in_one_engine(scene):
    scene.join("a", model("m", "tools"))
    scene.join("b", model("m", "vision"))
    assert scene.scheduler.can_serve(Demand("m", frozenset(["tools"])))
    assert not scene.scheduler.can_serve(Demand("m", frozenset(["tools", "vision"])))
    assert not scene.scheduler.can_serve(Demand("other"))


def test_a_long_prompt_waits_for_room_until_that_engine_leaves(scene):
    scene.join("small", model(context=4096))
    large = scene.join("large", model(context=32768))
    first, second = scene.ask(tokens=10_000), scene.ask(tokens=10_000)
    assert (place(first), place(second)) == ("large", None)
    assert scene.leave(large) == [second]
    assert place(second) == "small"


def test_a_prompt_that_seems_too_long_for_all_goes_to_the_largest(scene):
    scene.join("small", model(context=4096), speed=500)
    scene.join("large", model(context=8192), speed=5)
    assert scene.visit(tokens=100_000) == "large"


def test_context_classes_round_up_by_half_at_most():
    classes = {tokens: Demand.context_class(tokens) for tokens in range(1024, 70_000)}
    assert all(tokens <= size < tokens * 1.5 for tokens, size in classes.items())
    assert sorted(set(classes.values()))[:5] == [1024, 1536, 2048, 3072, 4096]


def test_spellings_of_a_name_are_one_model(scene):
    scene.join("a", model("Smol:latest"))
    assert scene.visit("c", "smol") == "a"


def test_a_waiting_request_starts_when_an_engine_joins_grows_or_learns(scene):
    first, second, third = scene.ask(), scene.ask(), scene.ask("c", "m", "tools")
    engine = scene.join("a")
    assert scene.granted == [first]
    assert scene.offer(engine, model(), slots=3) == [second]
    assert scene.offer(engine, model("m", "tools"), slots=3) == [third]


def test_an_engine_that_shrinks_first_runs_down(scene):
    engine = scene.join("a", slots=2)
    first, second, third = scene.ask(), scene.ask(), scene.ask()
    scene.offer(engine, model(), slots=1)
    assert (scene.end(first), scene.end(second)) == ([], [third])


def test_a_retry_waits_for_another_engine(scene):
    failed = scene.join("failed")
    assert not scene.scheduler.can_serve(Demand("m", avoid=frozenset([failed.id])))
    scene.join("other")
    first, second = scene.ask(avoid=[failed]), scene.ask(avoid=[failed])
    assert scene.visit() == "failed"
    assert scene.end(first) == [second]
    assert place(second) == "other"


def test_a_private_request_never_reaches_an_untrusted_engine(scene):
    scene.join("stranger", trusted=False)
    own = scene.join("own")
    first, second = scene.ask(trusted_only=True), scene.ask(trusted_only=True)
    assert scene.visit() == "stranger"
    scene.leave(own)
    scene.end(first)
    assert second.waiting
    assert not scene.scheduler.can_serve(second.demand)


def test_work_without_a_slot_goes_to_the_least_busy_local_match(scene):
    counting = Demand("m", frozenset(["count"]))
    assert scene.scheduler.any_seat(counting) is None
    scene.join("busy", model("m", "count"))
    scene.ask()
    scene.join("unable")
    scene.join("far", model("m", "count"), remote=True)
    assert scene.scheduler.any_seat(counting).engine.handle == "busy"
    idle = scene.join("idle", model("m", "count"))
    assert scene.scheduler.any_seat(counting).engine is idle
    assert idle.busy == 0


def test_a_failing_engine_rests_ever_longer_until_it_succeeds(scene):
    scene.join("sick", speed=100)
    scene.join("slow", speed=10)
    assert [scene.visit(outcome=FAILED) for _ in range(2)] == ["sick"] * 2
    for rest in (5, 10, 20, 40, 80, 160, 300, 300):
        assert scene.visit(outcome=FAILED) == "sick"
        scene.wait(rest - 1)
        assert scene.visit() == "slow"
        scene.wait(1)
    assert scene.visit() == "sick"
    assert [scene.visit(outcome=FAILED) for _ in range(4)] == ["sick"] * 3 + ["slow"]


def test_the_end_of_a_rest_starts_a_waiting_request(scene):
    scene.join("sick")
    for _ in range(3):
        scene.visit(outcome=FAILED)
    scene.join("well")
    _, waiting = scene.ask(), scene.ask()
    assert (scene.wait(4), scene.wait(1)) == ([], [waiting])


def test_a_fleet_that_is_all_resting_is_still_tried(scene):
    scene.join("only")
    assert [scene.visit(outcome=FAILED) for _ in range(10)] == ["only"] * 10


def test_a_client_that_hangs_up_counts_against_no_engine(scene):
    scene.join("fast", speed=100)
    scene.join("slow", speed=10)
    assert {scene.visit(outcome=Outcome()) for _ in range(10)} == {"fast"}
