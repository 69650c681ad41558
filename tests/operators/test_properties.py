"""Random programs: every candidate agrees with plain reverse mode."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from kits import JAX, TORCH
from oracles import check_candidates, kinds_of

import derivant as dv
from derivant._operators.tasks import Kind

pytestmark = pytest.mark.filterwarnings("ignore:derivant")


def product(kit, w, h, width):
    return h @ w[: h.shape[-1], :width]


# Each maps batch × tokens × features to the same, given weights, an earlier value and a number.
LAYERS = {
    "product": lambda kit, w, h, old, n: product(kit, w, h, n),
    "tanh": lambda kit, w, h, old, n: kit.xp.tanh(h + w[0, : h.shape[2]]),
    "relu": lambda kit, w, h, old, n: kit.relu(h + 1),
    "skip": lambda kit, w, h, old, n: h + product(kit, w, old, h.shape[2]).mean(1)[:, None],
    "gate": lambda kit, w, h, old, n: h * kit.xp.sin(product(kit, w, h, h.shape[2])),
    "transpose": lambda kit, w, h, old, n: h.swapaxes(1, 2),
    "reshape": lambda kit, w, h, old, n: h.reshape(len(h), h.shape[2], h.shape[1]),
    "merge": lambda kit, w, h, old, n: (
        product(kit, w, h.swapaxes(0, 1).reshape(-1, h.shape[2]), n)
        .reshape(h.shape[1], len(h), n)
        .swapaxes(0, 1)
    ),
    "slice": lambda kit, w, h, old, n: h[:, :, min(n // 2, h.shape[2] - 1) :],
    "concatenate": lambda kit, w, h, old, n: kit.xp.concatenate([h[:, :, :3], 2 * h[:, :, :2]], 2),
    "sum": lambda kit, w, h, old, n: h.sum(1)[:, None],
    "centre": lambda kit, w, h, old, n: h - h.mean(2)[:, :, None],
    "attend": lambda kit, w, h, old, n: kit.xp.tanh(h @ h.swapaxes(1, 2)) @ h,
    "cumsum": lambda kit, w, h, old, n: kit.xp.cumsum(h, 2),
    "stop": lambda kit, w, h, old, n: h * kit.stop_gradient(kit.xp.cos(h)),
}

PROGRAMS = st.fixed_dictionaries(
    {
        "layers": st.lists(
            st.tuples(st.sampled_from(list(LAYERS)), st.integers(1, 6)), min_size=1, max_size=6
        ),
        "shape": st.tuples(st.integers(1, 4), st.integers(1, 3), st.integers(1, 4)),
        "mode": st.sampled_from(["batched", "whole", "weights"]),
        "square": st.booleans(),
        "transposed": st.booleans(),
        "chunked": st.booleans(),
        "kind": st.sampled_from(list(Kind)[:8]),
    }
)


def check(kit, layers, shape, mode, square, transposed, chunked, kind):
    def apply(w, x):
        h = x
        for position, (name, n) in enumerate(layers):
            h = LAYERS[name](kit, w[position % 2], h, x, n)
        if square:
            h = h.reshape(len(h), -1) @ kit.random(int(np.prod(h.shape[1:])), shape[1] * shape[2])
        return h

    w, x, batched = (
        [kit.random(6, 6, seed=i) / 2 for i in range(2)],
        kit.random(*shape),
        mode == "batched",
    )
    f, point = (lambda w: apply(w, x), w) if mode == "weights" else (lambda x: apply(w, x), x)
    J, matrix = dv.jacobian(f, point, batched=batched), kit.jacobian(f, point, batched)
    J, matrix = (J.T, matrix.swapaxes(-1, -2)) if transposed else (J, matrix)
    check_candidates(
        kit, J, matrix, kind if kind in kinds_of(J) else Kind.NORM, chunked, floor=1e-12
    )


@settings(max_examples=200)
@given(PROGRAMS)
def test_random_torch_programs(program):
    check(TORCH, **program)


@settings(max_examples=6)
@given(PROGRAMS)
def test_random_jax_programs(program):
    check(JAX, **program)
