"""Tickets that only borrow their slots."""

import math

import pytest

from tests.scheduler.kit import Scene, model, place
from tokenferry.scheduler import QueueFull


def borrow(scene, loss=0, name="m", **more):
    ticket = scene.ask("night", name, yields=True, **more)
    ticket.loss = lambda: loss
    return ticket


def test_a_free_slot_is_used_before_one_is_taken_back(scene):
    scene.join("a", slots=2)
    borrower = borrow(scene)
    assert place(scene.ask()) == place(borrower) == "a"
    assert place(scene.ask()) == "a" and borrower.displaced


def test_it_waits_behind_every_other_whatever_its_priority(scene):
    scene.join("a", model("m"), model("n"))
    scene.ask()
    borrower, other = borrow(scene, priority=100), scene.ask(name="n", priority=-100)
    assert [scene.turn(), scene.turn()] == [other, borrower]


def test_the_one_that_loses_least_goes_first(scene):
    scene.join("a", slots=2)
    scene.join("b", slots=2)
    borrowers = [borrow(scene, loss) for loss in (30, math.inf, 10, 20)]
    for _ in borrowers:
        scene.ask()
    assert [t.loss() for t in scene.granted[4:] if t.displaced] == [10, 20, 30, math.inf]
    assert scene.ask().waiting


@pytest.mark.parametrize(("own_slots", "displaced"), [(None, True), (1, False)])
def test_another_models_ticket_goes_only_if_they_share_slots(scene, own_slots, displaced):
    scene.join("a", model("m", slots=own_slots), model("n", slots=own_slots))
    if own_slots:
        scene.ask()
    borrower = borrow(scene, name="n")
    assert scene.ask().waiting != displaced == borrower.displaced


def test_its_backlog_fills_no_queue_but_its_own():
    scene = Scene(max_waiting=2, max_waiting_per_caller=2)
    scene.join("a")
    scene.ask()
    borrow(scene), borrow(scene)
    with pytest.raises(QueueFull):
        borrow(scene)
    assert scene.ask("night").waiting and scene.ask("night").waiting


def test_its_tokens_do_not_count_against_its_callers_other_requests(scene):
    scene.join("a")
    scene.end(borrow(scene, tokens=100_000))
    scene.ask("day", tokens=100)
    scene.ask("day")
    own = scene.ask("night")
    assert scene.turn() is own


def test_what_other_relays_have_borrowed_is_left_for_the_engines_relay_to_take_back(scene):
    engine = scene.join("a", remote=True)
    engine.lent_elsewhere = {"": 1}
    scene.offer(engine, model(), slots=0)
    assert borrow(scene).waiting
    assert [place(scene.ask()), place(scene.ask())] == ["a", None]
