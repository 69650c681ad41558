"""What DistributedDataParallel does before and after the forward pass of its module."""

from typing import Any

from torch import Tensor

from derivant._backends.torch.core.internals import has_forward_hooks


def is_ordinary(wrapper: Any) -> bool:
    """Whether its forward pass is those two steps round a plain call of its module."""
    return not (
        wrapper.static_graph
        or wrapper.mixed_precision
        or wrapper._delay_all_reduce_params
        or wrapper._use_python_reducer
        or has_forward_hooks(wrapper)
    )


def before_forward(wrapper: Any) -> None:
    wrapper._pre_forward(None)


def after_forward(wrapper: Any, results: list[Tensor]) -> list[Tensor]:
    return wrapper._post_forward(results)
