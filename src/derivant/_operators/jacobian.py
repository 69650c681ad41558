"""`dv.jacobian`: runs and linearises the user's function once."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from derivant._backends.compiler import outside_compiler
from derivant._backends.operators import Linearization
from derivant._operators.operator import Jacobian
from derivant._operators.subject import Subject, with_subject
from derivant._util.errors import BadValueError

_CALL = "dv.jacobian"


@outside_compiler
def jacobian(
    f: Callable[[Any], Any],
    x: Any,
    *,
    batched: bool = False,
    coupling: Literal["raise", "constant"] = "raise",
    memory: int | str | None = None,
    has_aux: bool = False,
    devices: Any = None,
) -> Jacobian:
    """The Jacobian of `f` at `x`, as an operator. `f` runs once, and no matrix is formed.

    Args:
        f: A JAX or PyTorch function, or module, of one argument. What it closes over is constant.
        x: A real array, or a pytree. Leaves that are not floating point are carried along. A
            PyTorch module stands for its trainable parameters: `f` is given a module, and results
            that are shaped like `x` are dicts by parameter name.
        batched: Whether axis 0 of every floating leaf of `x` and `f(x)` counts independent
            samples. The operator is then the stack of each sample's own Jacobian.
        coupling: With "constant", whatever is reduced over the batch, such as the statistics of
            batch normalisation, is held constant in the operator. `J.value` and outer gradients
            treat it as the framework does. Without `batched`, the batch is the first axis of f(x).
        memory: The most working memory of one call, in bytes or as a string such as "512MB", on
            top of one ordinary gradient and the result. By default an eighth of the device's.
        has_aux: Whether `f` returns a pair, whose second part goes to `J.aux` untouched.
        devices: A JAX mesh, or a `torch.distributed` process group whose ranks all pass the same
            `f` and `x`. Samples or directions are shared among them, each within `memory`.

    Raises:
        CoupledBatchError: If `batched` is true and samples depend on each other, or if they do so
            in a way that `coupling="constant"` cannot hold.
    """
    if not isinstance(coupling, str) or coupling not in ("raise", "constant"):
        raise BadValueError._at(_CALL, f"coupling is {coupling!r}", 'give "raise" or "constant".')
    use = partial(_jacobian, holds_statistics=coupling == "constant")
    return with_subject(use, _CALL, f, x, batched, memory, has_aux, devices)


def _jacobian(subject: Subject, holds_statistics: bool) -> Jacobian:
    record = subject.operators.linearize(subject, subject.point, subject.call)
    return subject.xp.with_one_read(lambda: jacobian_from(subject, record(), holds_statistics))


def jacobian_from(
    subject: Subject, linearization: Linearization, holds_statistics: bool = False
) -> Jacobian:
    outputs, (results, aux) = subject.outputs, linearization.aux
    matrix = subject.matrix(
        subject.shared(linearization), outputs, holds_statistics=holds_statistics
    )
    return Jacobian(matrix, outputs, subject.inputs, outputs.tree.unflatten(results), aux)
