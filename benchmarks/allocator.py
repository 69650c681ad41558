"""Peak memory as each framework's own allocator reports it."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any


def torch_peak(function: Callable[..., Any], *args: Any) -> int:
    """The most bytes that a call holds at once, above what was held before it."""
    import torch
    from torch.profiler import ProfilerActivity, profile

    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        function(*args)
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        function(*args)
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(accumulate((event.nbytes() for event in events), initial=0))


def jax_peak(function: Callable[..., Any], *args: Any) -> int:
    """The temporary and output bytes that XLA allocates for the compiled function."""
    import jax

    sizes = jax.jit(function).lower(*args).compile().memory_analysis()
    return sizes.temp_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
