"""Safety of the agreement under any order of messages, and the rule for quorums."""

import itertools
import json
import random

import pytest

from thinwire.elastic.membership.paxos import Paxos
from thinwire.elastic.membership.view import Member, View


def view_of(workers, witnesses=0):
    voters = [Member(f"id{index}", "127.0.0.1:1", index) for index in range(workers + witnesses)]
    return View("run", 0, tuple(voters[:workers]), tuple(voters[workers:]), workers)


@pytest.mark.parametrize(("workers", "witnesses"), [(1, 0), (2, 0), (2, 1), (3, 0), (4, 0), (5, 1)])
def test_of_any_two_sides_exactly_one_is_a_quorum(workers, witnesses):
    view = view_of(workers, witnesses)
    ids = {voter.id for voter in view.voters}
    for count in range(len(ids) + 1):
        for side in map(set, itertools.combinations(ids, count)):
            assert view.is_quorum(side) != view.is_quorum(ids - side)
            assert view.is_quorum(side) or 2 * count <= len(ids)


def simulate(size, generator):
    """Messages are lost, repeated and reordered while anybody proposes. Returns the values chosen."""
    view = view_of(size)
    voters = {voter.id: Paxos(voter.id, view.is_quorum) for voter in view.voters}
    in_flight, chosen = [], set()

    def send(sender, receivers, message):
        in_flight.extend((sender, receiver, json.dumps(message)) for receiver in receivers if message)

    for turn in range(250):
        if not in_flight or generator.random() < 0.06:
            proposer = generator.choice(list(voters))
            send(proposer, voters, voters[proposer].propose(lambda turn=turn: turn if turn % 5 else None))
        index, fate = generator.randrange(len(in_flight)), generator.random()
        sender, receiver, text = in_flight[index] if fate < 0.1 else in_flight.pop(index)
        if fate < 0.85:
            reply, to_all = voters[receiver].receive(sender, json.loads(text))
            send(receiver, [sender], reply)
            send(receiver, voters, to_all)
            chosen.add(voters[receiver].chosen)
    return chosen - {None}


@pytest.mark.parametrize("size", [2, 3, 4, 5])
def test_never_two_values_are_chosen(size):
    generator = random.Random(size)
    counts = [len(simulate(size, generator)) for _ in range(100)]
    assert max(counts) == 1 and counts.count(1) > 50


def test_a_view_survives_json():
    view = view_of(3, 1).successor({"id0": ("lost", "why")}, [Member("new", "127.0.0.1:2")])
    assert View.from_json(json.loads(json.dumps(view.to_json()))) == view
    assert [member.number for member in view.members] == [1, 2, 3] and view.epoch == 1
