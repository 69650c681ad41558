"""A run of ours leaves a module as it was, even one that only its call makes known."""

import pytest
import torch
from torch import nn

import derivant as dv

CALLS = {
    "check": dv.check,
    "graph": dv.graph,
    "memory": dv.memory,
    "simplify": lambda f, x: dv.simplify(f)(x),
    "derivative": lambda f, x: dv.derivative(f, 2)(x),
}


class Counting(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x)


def with_other_weights(net, x):
    return torch.func.functional_call(net, {"weight": 2 * net.weight}, (x,))


def in_eval_mode(net, x):
    y = net.eval()(x)
    net.train()
    return y


def plainly_and_then_with_other_weights(net, x):
    return net(x) * with_other_weights(net, x)


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    "apply", [with_other_weights, in_eval_mode, plainly_and_then_with_other_weights]
)
def test_a_passing_change_does_not_stay(call, apply):
    nets = {"hidden": [nn.Linear(1, 1).double()]}
    weight = nets["hidden"][0].weight
    CALLS[call](lambda x: apply(nets["hidden"][0], x[None]).sin().sum(), torch.tensor(0.3).double())
    assert nets["hidden"][0].weight is weight
    assert nets["hidden"][0].training


@pytest.mark.parametrize("apply", [lambda net, x: net(x), with_other_weights])
def test_what_its_call_changes_is_undone(apply):
    nets = {"hidden": [Counting(1, 1).double()]}
    dv.check(lambda x: apply(nets["hidden"][0], x).sum(), torch.ones(1).double())
    assert nets["hidden"][0].calls == 0
