"""Objects hear of every optimizer's step."""

import torch

from thinwire._utils.step_hooks import call_before_steps


def test_a_listener_may_be_freed_or_added_in_the_middle_of_a_step():
    heard, alive = [], {}

    class Listener:
        def __init__(self, name):
            self.name, alive[name] = name, self
            call_before_steps(self.hear)

        def hear(self, optimizer):
            heard.append(self.name)
            if self.name == "first" and alive.pop("freed", None):
                Listener("added")

    for name in ("first", "freed", "last"):
        Listener(name)
    optimizer = torch.optim.SGD([torch.zeros(1)])
    optimizer.step()
    optimizer.step()
    alive.clear()
    assert heard == ["first", "last", "first", "last", "added"]
