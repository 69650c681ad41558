"""A function of modules, as a function of their trainable parameters."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from derivant._backends.core import Adapted
from derivant._backends.torch.core import internals
from derivant._backends.torch.core.internals import autograd
from derivant._backends.torch.core.internals.module_copies import ModuleCopies, is_lazy
from derivant._util.errors import BadStateError, BadTypeError, BadValueError
from derivant._util.substitution import first_held


def adapt_models(f: Callable[[Any], Any], x: Any, batched: bool, call: str) -> Adapted | None:
    """Each module that has trainable parameters becomes a dict of them."""
    leaves, tree = internals.flatten(x)
    roots = {position: leaf for position, leaf in enumerate(leaves) if isinstance(leaf, Module)}
    named = _trainable(roots)
    if not named:
        return None
    if batched:
        raise BadValueError._at(
            call,
            "batched=True needs the batch on axis 0 of x, but x holds a module, whose parameters "
            "all samples share",
            "leave out batched=True: an f that gives a loss for each sample has their gradients "
            "as its rows. To differentiate in the module's inputs, pass those as x.",
        )
    modules = list({id(m): m for root in roots.values() for m in root.modules()}.values())
    _require_copyable(modules, call)
    names = [name for own in named.values() for name in own]
    parameters = [parameter for own in named.values() for parameter in own.values()]

    def of_dicts(given: Any) -> Any:
        parts = tree.flatten_up_to(given)
        tensors = [parts[position][name] for position, own in named.items() for name in own]
        pairs = list(zip(parameters, tensors, strict=True))
        for parameter, tensor in pairs:
            if type(parameter) is torch.nn.Parameter:
                vars(tensor).update(vars(parameter))
        copies, first = ModuleCopies(modules, pairs), autograd.next_sequence_number()
        for position, root in roots.items():
            parts[position] = copies.of(root)
        result = f(tree.unflatten(parts))
        given_roots = [parts[position] for position in roots]
        _require_copies_used(result, first, names, pairs, given_roots, call)
        copies.hand_back()
        return result

    dicts = [named.get(position, leaf) for position, leaf in enumerate(leaves)]
    return Adapted(of_dicts, tree.unflatten(dicts))


def _trainable(roots: dict[int, Module]) -> dict[int, dict[str, Tensor]]:
    """For each module that has any. A parameter that several share belongs to the first."""
    named: dict[int, dict[str, Tensor]] = {}
    seen: set[int] = set()
    with internals.no_function_modes():
        for position, root in roots.items():
            own = {name: p for name, p in root.named_parameters() if p.requires_grad}
            if own:
                named[position] = {name: p for name, p in own.items() if id(p) not in seen}
                seen.update(map(id, own.values()))
    return named


def _require_copyable(modules: Sequence[Module], call: str) -> None:
    for module in modules:
        kind = type(module).__name__
        if is_lazy(module):
            problem = f"x holds a {kind}, which is not complete before its first call"
            raise BadStateError._at(call, problem, "run the module on one batch first.")
        is_scripted = isinstance(module, torch.jit.ScriptModule)
        if is_scripted and any(parameter.requires_grad for parameter in module.parameters()):
            raise BadTypeError._at(
                call,
                f"x holds a {kind}, whose parameters TorchScript keeps out of reach",
                "pass the module from which it was scripted or traced, or freeze it with "
                "requires_grad_(False).",
            )


def _require_copies_used(
    result: Any,
    first: int,
    names: Sequence[str],
    pairs: Sequence[tuple[Tensor, Tensor]],
    copies: Sequence[Module],
    call: str,
) -> None:
    """A use of the user's own parameter is constant, which must not come about by mistake."""
    read = _read_by(result, first)
    own = {
        name: pair for name, pair in zip(names, pairs, strict=True) if _identity(pair[0]) in read
    }
    if not own:
        return
    held = first_held(copies, {id(parameter) for parameter, _ in own.values()}, Tensor)
    for name, (parameter, tensor) in own.items():
        if parameter is held:
            raise BadValueError._at(
                call,
                f"the module reaches its parameter {name!r} through an object that is not a "
                "module, so that use would be left out of the derivative",
                "make that object a torch.nn.Module, or pass it the layer when it is called.",
            )
        if held is None and _identity(tensor) not in read:
            raise BadValueError._at(
                call,
                f"f does not use its argument for the parameter {name!r}, but the module that it "
                "closes over, which is constant",
                f"run the module that f is given: {call}(lambda m: m(inputs), model). To hold a "
                "part constant, run it under torch.no_grad(), or call requires_grad_(False) on it.",
            )


def _identity(tensor: Tensor) -> Any:
    """How the autograd graph knows it. In a nested call, even a parameter has a node."""
    return autograd.node_of(tensor) or id(tensor)


def _read_by(result: Any, first: int) -> set[Any]:
    """The `_identity` of each tensor behind `result`, back to the node that has number `first`."""
    tensors = [leaf for leaf in internals.flatten(result)[0] if isinstance(leaf, Tensor)]
    nodes = list(autograd.walk(tensors, first))
    leaves = [node.variable for node in nodes if hasattr(node, "variable")]
    return {*nodes, *map(id, leaves), *map(id, tensors)}
