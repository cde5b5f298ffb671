"""Hooks that tell an object of gradients."""

import torch
from torch import nn

from thinwire.auto.apply.gradients import on_each_gradient


class Listener:
    def __init__(self, calls):
        self.calls = calls

    def note(self):
        self.calls.append("listener")


def test_a_listener_that_dies_during_backward_falls_silent_and_leaves_the_hooks_alone():
    param, calls = nn.Parameter(torch.ones(())), []
    owners = [Listener(calls)]  # the only reference, and in no cycle
    param.register_post_accumulate_grad_hook(lambda _: owners.clear() if calls else None)
    on_each_gradient([param], owners[0].note)
    param.register_post_accumulate_grad_hook(lambda _: calls.append("last"))
    hooks = list(param._post_accumulate_grad_hooks)
    for _ in range(2):
        (2 * param).backward()
    assert calls == ["listener", "last", "last"] and list(param._post_accumulate_grad_hooks) == hooks
