"""Tracing the user's function itself: on which tensors, and what its trace depends on."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.autograd import forward_ad

from derivant._backends.staging import TraceOptions
from derivant._backends.torch.capture.terms.aliases import Aliases
from derivant._backends.torch.capture.terms.listing import draws
from derivant._backends.torch.core import internals, layouts
from derivant._backends.torch.core.sandbox import Sandbox, StandIns
from derivant._backends.torch.core.tensors import address, is_floating
from derivant._ir.terms import STORE, Expression
from derivant._util.state.reads import CannotKeep
from derivant._util.state.watch import Watch, is_reached

_SEEDING = {"manual_seed", "manual_seed_all", "set_state", "set_rng_state", "Generator"}
_NODE_HOOKS = {"register_hook", "register_prehook"}


def is_in_transform(tensor: Tensor) -> bool:
    """Whether a transform follows it, whatever its `requires_grad` says."""
    return internals.is_transformed(tensor) or forward_ad.unpack_dual(tensor).tangent is not None


def example_of(tensor: Tensor, *, tracked: bool) -> Tensor:
    """A leaf with real values, outside every transform."""
    copy = layouts.copy(internals.first_sample(tensor).detach())
    if tracked and is_floating(copy):
        internals.copy_hooks(tensor, copy.requires_grad_())
    return copy


@contextmanager
def outside_transforms(options: TraceOptions, sandbox: Sandbox) -> Iterator[None]:
    """`functional_call` puts a transform's tensors into a module. A trace needs plain ones."""

    def choose(tensor: Tensor) -> Tensor:
        # A transform inside `f` has tensors of its own, which are no part of its state.
        is_state = is_reached(tensor) or (options.keeps_effects and not internals.in_functorch())
        if not is_state or not is_in_transform(tensor):
            return tensor
        if id(tensor) not in options.stand_ins:
            with internals.at_top_level():
                options.stand_ins[id(tensor)] = tensor, example_of(tensor, tracked=True)
        return options.held_for(tensor)

    if not options.in_transform:
        yield
        return
    with StandIns(sandbox, choose).installed():
        yield


def audit(watch: Watch, expression: Expression, aliases: Aliases, options: TraceOptions) -> None:
    """Raises `CannotKeep` for what the trace would repeat wrongly."""
    is_seeded = not _SEEDING.isdisjoint(watch.names) or watch.has_run(torch.set_rng_state)
    if is_seeded and draws(expression):
        fix = "seed it outside, and leave dropout out of checkpoints that f differentiates"
        raise CannotKeep("f sets the state of a random generator", fix)
    if "grad_fn" in watch.names and not _NODE_HOOKS.isdisjoint(watch.names):
        raise CannotKeep("f puts a hook on an autograd node", "write it as an autograd.Function")
    outside = {id(x): x for x in (*watch.arrays, *aliases.constants.values())}
    sharing = Counter(address(internals.unwrapped(x)) for x in outside.values())
    stores = (x for x in expression.effects if x.attr.name == STORE)
    if any(sharing[address(x.args[0].attr)] > 1 for x in stores):
        raise CannotKeep("f writes to a tensor that shares its memory with another", "clone one")
    used = {id(term.attr) for term in expression.constants}
    used -= {id(stand_in) for _, stand_in in options.stand_ins.values()}
    watch.holds_arrays |= any(
        key in used and not watch.has_reached(x) for key, x in outside.items()
    )


def refuse_attributes(watch: Watch, arguments: Sequence[Tensor]) -> None:
    """A trace runs on copies of the arguments."""
    for name in sorted({name for x in arguments for name in vars(x)} & watch.names):
        raise CannotKeep(f"f uses the attribute `{name}` of an argument", "pass that on its own")
