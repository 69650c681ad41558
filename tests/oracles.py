"""What each member must give, from a dense matrix; and ways to run what the planner passed over."""

from unittest import mock

import numpy as np

from derivant._engine.jobs import group
from derivant._operators.matrix import Matrix, MemberCall
from derivant._operators.pattern import indices_of
from derivant._operators.planner import Choice
from derivant._operators.quantities import summands_of
from derivant._operators.recipe import Recipe
from derivant._operators.routes import colour, offers
from derivant._operators.second.forward import ForwardLaplacian
from derivant._operators.subject import with_subject
from derivant._operators.tasks import Candidate, Kind, Task


def close(actual, expected, tolerance=1e-10, floor=1e-300):
    expected = np.asarray(expected)
    assert np.shape(actual) == expected.shape
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance * scale + floor)


def expected(kind, matrix):
    squares = np.abs(matrix) ** 2
    if kind is Kind.CENTRED_GRAM:
        return expected(Kind.GRAM, matrix - matrix.mean(-2, keepdims=True))
    return {
        Kind.NORM: lambda: squares.sum((-2, -1)),
        Kind.ROW_NORMS: lambda: squares.sum(-1),
        Kind.COLUMN_NORMS: lambda: squares.sum(-2),
        Kind.TRACE: lambda: np.trace(matrix, axis1=-2, axis2=-1),
        Kind.DIAGONAL: lambda: np.diagonal(matrix, axis1=-2, axis2=-1),
        Kind.GRAM: lambda: matrix @ matrix.conj().swapaxes(-2, -1),
        Kind.DENSE: lambda: matrix,
    }[kind]()


MEMBERS = {
    Kind.NORM: lambda J, **options: J.squared_norm(**options),
    Kind.ROW_NORMS: lambda J, **options: J.squared_norm(per="output", **options),
    Kind.COLUMN_NORMS: lambda J, **options: J.squared_norm(per="input", **options),
    Kind.TRACE: lambda J, **options: J.trace(**options),
    Kind.DIAGONAL: lambda J, **options: J.diagonal(**options),
    Kind.GRAM: lambda J, **options: J.gram(**options),
    Kind.CENTRED_GRAM: lambda J, **options: J.gram(center=True, **options),
    Kind.DENSE: lambda J, **options: J.dense(**options),
}
LINEAR = "the backward pass is linear"
TREES = (Kind.ROW_NORMS, Kind.COLUMN_NORMS, Kind.DIAGONAL)


def kinds_of(J):
    square = J.shape[-1] == J.shape[-2]
    return [kind for kind in MEMBERS if square or kind not in (Kind.TRACE, Kind.DIAGONAL)]


def check_members(kit, J, matrix, kinds=None, tolerance=1e-10, **options):
    assert J.shape == matrix.shape
    for kind in kinds or kinds_of(J):
        result = MEMBERS[kind](J, **options)
        result = kit.flat(result, matrix.ndim == 3) if kind in TREES else kit.numpy(result)
        close(result, expected(kind, matrix), tolerance)


def check_products(kit, J, matrix, x, tolerance=1e-10):
    batched = matrix.ndim == 3
    for operator, dense, like in ((J, matrix, x), (J.T, matrix.swapaxes(-2, -1), J.value)):
        v = kit.map(lambda a: kit.random(*a.shape) if kit.is_floating(a) else a, like)
        wanted = np.einsum("...ij,...j->...i", dense, kit.flat(v, batched))
        close(kit.flat(operator @ v, batched), wanted, tolerance)


def recipe_of(structure, task, candidate, chunked):
    chunkings = []
    for job in group(summands_of(structure, task, candidate), structure.dtype, structure.xp.device):
        labels = job._divisible()[:2] if chunked else []
        chunkings.append(job.chunked({label: (label.size + 1) // 2 for label in labels}))
    return Recipe(structure, task, candidate, chunkings)


def every_result(J, kind, chunked, false=()):
    """The name and result of each candidate, in ragged chunks if `chunked`, with no fallback.

    `false` holds the claims that are untrue of this function. Their tests must fail, and all others
    must pass.
    """
    matrix, task = J._recorded(), Task(kind, J._transposed)
    structure, linearization = matrix.structure, matrix.linearization
    task = task._replace(indices=indices_of(structure, linearization.slots, needed=True))
    coloured = colour.candidates(structure, task, None)
    for candidate in [*offers.candidates(structure, task), *coloured]:
        if not isinstance(candidate, Candidate):
            continue
        recipe = recipe_of(structure, task, candidate, chunked)
        with linearization.session("test"):
            extras = J._mean_row(MemberCall("test")) if kind is Kind.CENTRED_GRAM else []
            slots = [*linearization.slots, *extras]
            for check in candidate.checks:
                passed = bool(check.test(slots, linearization.pull))
                assert passed == (check.claim.text not in false), (candidate.method, check.claim)
            if any(check.claim.text in false for check in candidate.checks):
                continue
            result, _ = recipe(slots, linearization.pull, None)
        yield f"{candidate.route.name}: {candidate.method}", J._unbatched(result)


def check_candidates(kit, J, matrix, kind, chunked, floor=1e-300, false=()):
    names = []
    for name, result in every_result(J, kind, chunked, false):
        try:
            close(kit.numpy(result), expected(kind, matrix), 1e-9, floor)
        except AssertionError as error:
            raise AssertionError(f"{kind} by {name}: {error}") from None
        names.append(name)
    assert names
    return names


def differences(f, x, step=1e-6):
    """The Jacobian of a function of a NumPy vector, by central differences."""
    return np.stack([(f(x + step * e) - f(x - step * e)) / (2 * step) for e in np.eye(len(x))], -1)


def second_differences(kit, f, x, weights=None, step=1e-3):
    """The Laplacian of each sample of a batched function of one array, to fourth order."""
    x, total = kit.numpy(x), 0
    for position, unit in enumerate(np.eye(x[0].size)):
        values = [
            kit.numpy(f(kit.array(x + k * step * unit.reshape(x[0].shape)))) for k in range(-2, 3)
        ]
        weight = 1 if weights is None else np.ravel(weights)[position]
        total += weight * np.tensordot([-1, 16, -30, 16, -1], values, 1) / (12 * step**2)
    return total


def every_laplacian(f, x, batched=True, weights=None, chunked=True):
    """The name, Laplacian and gradient of each candidate of the forward route, as flat arrays."""
    found = []

    def run(subject):
        trace = subject.operators.trace(subject, subject.point, "test")
        assert trace.forward is not None, trace.obstacle
        forward = ForwardLaplacian.of(subject, trace)
        task, structure = (
            forward.task(gradient=True, weighted=weights is not None),
            forward.structure,
        )
        for candidate in offers.candidates(structure, task):
            recipe = recipe_of(structure, task, candidate, chunked)
            with_graph = task._replace(differentiated=True)  # so that this very recipe makes it
            choice = Choice(structure, with_graph, subject.budget, recipe, [])
            with (
                mock.patch.object(Matrix, "choose", return_value=choice),
                trace.forward.session("test"),
            ):
                given = [
                    *trace.forward.slots,
                    *subject.point,
                    *([] if weights is None else [weights.reshape(-1)]),
                ]
                rows = forward._run(task, MemberCall("test"), given, weights is not None)
            found.append((candidate.method, rows[:, 0], rows[:, 1:].swapaxes(1, 2)))

    with_subject(run, "test", f, x, batched, None, False, None)
    return found
