"""Models that an engine runs apart from each other."""

import random

import pytest

from tests.scheduler.kit import Scene, model, place


def test_a_model_with_its_own_slots_waits_only_for_itself():
    scene = Scene()
    scene.join("e", model("chat", slots=1), model("embed", slots=1), model("shared"))
    first, second = scene.ask(name="chat"), scene.ask(name="chat")
    others = [scene.ask(name="embed"), scene.ask(name="shared")]
    assert [place(each) for each in (first, second, *others)] == ["e", None, "e", "e"]
    assert scene.end(others[0]) == scene.end(others[1]) == []
    assert scene.end(first) == [second]


def test_a_running_request_counts_where_its_model_now_does():
    scene = Scene()
    engine = scene.join("e", model("a", slots=1), model("b", slots=1))
    running = scene.ask(name="a")
    scene.offer(engine, model("a"), model("b"))
    assert place(waiting := scene.ask(name="b")) is None
    assert scene.end(running) == [waiting]


@pytest.mark.parametrize("seed", range(20))
def test_no_request_waits_beside_a_slot_and_none_gets_a_taken_one(seed):
    chance, scene, tickets = random.Random(seed), Scene(), []
    own = dict.fromkeys("abc")
    engine = scene.join("e", *map(model, own), slots=2)

    def taken(name):
        names = [name] if own[name] is not None else [n for n in own if own[n] is None]
        return sum(bool(each.seat) and each.demand.model in names for each in tickets)

    for _ in range(300):
        scene.granted.clear()
        if (roll := chance.random()) < 0.1:
            own = {name: chance.choice([None, 0, 1, 2]) for name in own}
            scene.offer(engine, *(model(name, slots=n) for name, n in own.items()), slots=2)
        elif roll < 0.55 or not tickets:
            tickets.append(scene.ask(name=chance.choice("abc")))
        else:
            scene.end(tickets.pop(chance.randrange(len(tickets))))
        for ticket in tickets:
            name = ticket.demand.model
            slots = 2 if own[name] is None else own[name]
            assert taken(name) >= slots or not ticket.waiting
            assert taken(name) <= slots or ticket not in scene.granted
