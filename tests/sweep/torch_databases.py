"""Cases from the databases of operators and modules that the installed PyTorch tests itself on."""

from itertools import compress, islice
from unittest import mock

import torch
from kits import TORCH
from torch.testing._internal import common_methods_invocations
from torch.testing._internal.common_modules import module_db
from torch.utils import _pytree

from sweep.cases import MOST_ENTRIES, case_of

_SAMPLES = 2
_LOOKED_AT = 40
_LARGEST = 10**5
"""Entries in a sample. Those of `grid_sampler_3d` would fill the memory with graphs."""

OPERATORS = {
    op.full_name: op
    for op in common_methods_invocations.op_db
    if op.supports_autograd and torch.float64 in op.supported_backward_dtypes("cpu")
}
# Its backward pass reads the cotangent at an absolute offset, so reverse mode has no one answer.
del OPERATORS["as_strided_scatter"]
MODULES = {
    f"{info.formatted_name}{' in training' if training else ''}": (info, training)
    for info in module_db
    for training in ([False, True] if info.train_and_eval_differ else [False])
    if "Lazy" not in info.name and torch.float64 in info.dtypes
}


def _is_varied(leaf):
    is_tensor = isinstance(leaf, torch.Tensor) and leaf.layout is torch.strided
    return is_tensor and leaf.requires_grad and leaf.dtype == torch.float64


def _case(function, arguments):
    """Of `function(*arguments)`, in those tensors among them that require grad."""
    leaves, tree = _pytree.tree_flatten(arguments)
    positions = [i for i, leaf in enumerate(leaves) if _is_varied(leaf)]
    leaves = [leaf.detach() if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]

    def of_varied(*tensors):
        given = dict(zip(positions, tensors, strict=True))
        # Copies, since an operator may update its running statistics.
        others = (x.clone() if isinstance(x, torch.Tensor) else x for x in leaves)
        return function(*tree.unflatten([given.get(i, x) for i, x in enumerate(others)]))

    arrays = [leaves[i] for i in positions]
    if sum(x.numel() for x in arrays) > _LARGEST:
        return None
    try:
        results = TORCH.floating(of_varied(*(x.clone().requires_grad_().clone() for x in arrays)))
        tracked = [y.to_dense().sum().real for y in results if y.requires_grad]
        if not tracked or any(y.dtype not in (torch.float64, torch.complex128) for y in results):
            return None
        sum(tracked).backward()
    except RuntimeError:  # it reads memory outside its arguments, or has no first derivative
        return None
    # A statistic that a kernel returns untracked would make differences of the values useless.
    mask = [y.requires_grad for y in results]
    return case_of(TORCH, lambda *xs: list(compress(TORCH.floating(of_varied(*xs)), mask)), arrays)


def _spread(cases):
    """A few that are far apart in the database, and not trivial if any is not."""
    cases = [case for case in cases if case is not None]
    cases = [case for case in cases if len(case.x) > MOST_ENTRIES // 3] or cases
    return cases[:: -max(1, -(-len(cases) // _SAMPLES))]


def operator_cases(name):
    op = OPERATORS[name]

    def case(sample):
        def function(first, args, kwargs):
            # The trials set the seed, as a user would, outside the function.
            with mock.patch.object(common_methods_invocations, "wrapper_set_seed", _unseeded):
                result = op.get_op()(first, *args, **kwargs)
            return sample.output_process_fn_grad(result)

        return _case(function, (sample.input, sample.args, sample.kwargs))

    torch.manual_seed(0)
    samples = op.sample_inputs("cpu", torch.float64, requires_grad=True)
    return _spread(map(case, islice(samples, _LOOKED_AT)))


def _unseeded(function, *args, **kwargs):
    return function(*args, **kwargs)


def module_cases(name):
    """In the inputs and the parameters together."""
    info, training = MODULES[name]

    def case(sample):
        made, given = sample.constructor_input, sample.forward_input
        module = info.module_cls(*made.args, **made.kwargs).double().train(training)
        state = dict(module.named_parameters()) | dict(module.named_buffers())

        def function(state, args, kwargs):
            return torch.func.functional_call(module, state, args, kwargs)

        return _case(function, (state, given.args, given.kwargs))

    torch.manual_seed(0)
    samples = info.module_inputs_func(
        info, device="cpu", dtype=torch.float64, requires_grad=True, training=training
    )
    return _spread(case(sample) for sample in samples[:_LOOKED_AT] if sample.forward_input)
