"""Differential operators by plain nested reverse mode, and comparisons with it."""

from functools import partial, reduce

import jax
import numpy as np
import torch
from kits import JAX
from oracles import close

import derivant as dv
from derivant._backends.jax.core.jaxprs import equations


def _slope(kit, f, column):
    """Of a function from points × columns to one number for each point."""
    if kit is JAX:
        return lambda x: jax.grad(lambda x: f(x).sum())(x).reshape(len(x), -1)[:, column]

    def slope(x):
        y = f(x).sum()
        if not y.requires_grad:
            return x.new_zeros(len(x))
        (gradient,) = torch.autograd.grad(y, x, create_graph=True, materialize_grads=True)
        return gradient.flatten(1)[:, column]

    return slope


def by_reverse_mode(kit, f, x, operators):
    """For a batch of independent points, and a real result."""
    x = x if kit is JAX else x.detach().requires_grad_()
    shape, results = f(x).shape, []
    for operator in operators:
        entries = []
        for entry in range(int(np.prod(shape[1:]))):
            y, total = (lambda x, entry=entry: f(x).reshape(len(x), -1)[:, entry]), 0
            for index, coefficient in (operator + 0 * dv.D(0)).terms:
                columns = [column for column, power in index for _ in range(power)]
                total = total + coefficient * reduce(partial(_slope, kit), columns, y)(x)
            entries.append(total + 0 * kit.stop_gradient(x).reshape(len(x), -1)[:, 0])
        results.append(kit.xp.stack(entries, 1).reshape(shape))
    return results


def ours(kit, f, x, operators, **options):
    return dv.partials(f, x, operators, batched=True, **options)


def with_weight_gradient(kit, way, apply, weights, x, operators, **options):
    """The results and the gradient of a loss of them, as one vector."""

    def results(weights):
        return way(kit, partial(apply, weights), x, operators, **options)

    def loss(weights):
        anchor = sum(0 * w.sum() for w in kit.floating(weights))
        return anchor + sum(kit.xp.sin(y).sum() for y in results(weights))

    both = lambda weights: (results(weights), kit.grad(loss, weights))
    return kit.flat((jax.jit(both) if kit is JAX else both)(weights))


def assert_as_by_reverse_mode(kit, apply, weights, x, operators, tolerance=1e-9, **options):
    found = with_weight_gradient(kit, ours, apply, weights, x, operators, **options)
    wanted = with_weight_gradient(kit, by_reverse_mode, apply, weights, x, operators)
    assert np.isfinite(wanted).all()
    close(found, wanted, tolerance, 1e-13)


def route_of(f, x, operators, batched=True, **options):
    call = lambda x: dv.partials(f, x, operators, batched=batched, **options)
    return dv.simplify(call, exact=True).plan(x).operators[-1].partition("] by ")[2]


def calls_in(staged, *args):
    """The names of the framework's operations in a simplified function."""
    if isinstance(args[0], jax.Array):
        inside = (inner for eqn in jax.make_jaxpr(staged)(*args).eqns for inner in equations(eqn))
        return [eqn.primitive.name for eqn in inside]
    terms = staged._trace(args, {}).expression.terms
    return [term.attr.name for term in terms if term.op == "call"]


def products_in(staged, *args):
    return sum(name in ("mm", "addmm", "dot_general") for name in calls_in(staged, *args))
