"""`derivant svd` on a changed distilgpt2, beside the loops that people write in PyTorch."""

import io
import resource
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any

from derivant._util.text import format_bytes, format_seconds

HEADER = "Change | Method | Time | Speed-up | Error | Above the least possible | Peak memory"
MODEL, RANK, STEPS, REPEATS = "distilbert/distilgpt2", 32, 20, 3
METHODS = {
    "derivant": "`derivant svd`",
    "svd": "`torch.linalg.svd`",
    "lowrank": "`torch.svd_lowrank`, as it comes",
    "lowrank-wide": "`torch.svd_lowrank`, with `q=64, niter=4`",
}


def fine_tune(folder: Path) -> None:
    """Every weight is trained, on Python's own documentation."""
    from pydoc_data.topics import topics

    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(MODEL).train()
    model.save_pretrained(folder / "base")
    text = " ".join(" ".join(topics.values()).split()[:20_000])
    tokens = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(text, verbose=False).input_ids)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    for batch in tokens[: STEPS * 512].view(STEPS, 4, 128):
        optimizer.zero_grad()
        model(batch, labels=batch).loss.backward()
        optimizer.step()
    model.save_pretrained(folder / "tuned")


def merge_an_adapter(folder: Path) -> None:
    """Every matrix changes by one of rank 8, so the rest of the difference is rounding."""
    import torch
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(MODEL).requires_grad_(False)
    model.save_pretrained(folder / "base")
    for weight in model.parameters():
        if weight.ndim == 2:
            weight += 1e-3 * torch.randn(len(weight), 8) @ torch.randn(8, weight.shape[1])
    model.save_pretrained(folder / "tuned")


CHANGES = {"fine-tuned": fine_tune, "merged": merge_an_adapter}


def differences(folder: Path) -> Iterator[tuple[str, Any]]:
    from safetensors import safe_open

    with (
        safe_open(folder / "tuned/model.safetensors", "pt") as tuned,
        safe_open(folder / "base/model.safetensors", "pt") as base,
    ):
        for name in tuned.keys():  # noqa: SIM118
            if len(tuned.get_slice(name).get_shape()) == 2:
                yield name, tuned.get_tensor(name).float() - base.get_tensor(name).float()


def _loop(method: str, folder: Path) -> Callable[[], Any]:
    import torch
    from safetensors.torch import save_file

    def factors(matrix: Any) -> Any:
        if method == "svd":
            return torch.linalg.svd(matrix, full_matrices=False)
        options = {"q": RANK} if method == "lowrank" else {"q": 2 * RANK, "niter": 4}
        u, s, v = torch.svd_lowrank(matrix, **options)
        return u, s, v.T

    def run() -> None:
        torch.manual_seed(0)
        tensors = {}
        for name, matrix in differences(folder):
            u, s, vh = factors(matrix)
            for part, factor in {"U": u[:, :RANK], "S": s[:RANK], "Vh": vh[:RANK]}.items():
                tensors[f"{name}.{part}"] = factor.clone(memory_format=torch.contiguous_format)
        save_file(tensors, folder / method)

    return run


def _command(folder: Path) -> Callable[[], Any]:
    from derivant._cli.main import main
    from derivant._cli.svd.command import run  # noqa: F401  (imports are not timed)

    tuned, base, output = (str(folder / name) for name in ("tuned", "base", "derivant"))
    return partial(main, ["svd", tuned, "--base", base, "--rank", str(RANK), "-o", output])


def once(method: str, folder: Path) -> str:
    run = _command(folder) if method == "derivant" else _loop(method, folder)
    with redirect_stdout(io.StringIO()):
        start = perf_counter()
        run()
        seconds = perf_counter() - start
    return f"{seconds} {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024}"


def errors(folder: Path) -> tuple[dict[str, float], float]:
    """Each method's, and the least that the rank allows. In float64, relative to the change."""
    import torch
    from safetensors.torch import load_file

    outputs = {method: load_file(folder / method) for method in METHODS}
    lost, least, whole = dict.fromkeys(METHODS, 0.0), 0.0, 0.0
    for name, difference in differences(folder):
        squares = torch.linalg.svdvals(difference := difference.double()) ** 2
        least, whole = least + squares[RANK:].sum().item(), whole + squares.sum().item()
        for method, stored in outputs.items():
            u, s, vh = (stored[f"{name}.{part}"].double() for part in ("U", "S", "Vh"))
            lost[method] += (difference - u * s @ vh).square().sum().item()
    return {method: (each / whole) ** 0.5 for method, each in lost.items()}, (least / whole) ** 0.5


def _in_a_process(*arguments: Any) -> list[float]:
    command = [sys.executable, "-m", "benchmarks.adapters", *map(str, arguments)]
    return list(map(float, subprocess.check_output(command).split()))


def rows(change: str, folder: Path) -> Iterator[str]:
    _in_a_process(change, folder)  # so that this process stays small: a child inherits its peak
    runs = [{method: _in_a_process(method, folder) for method in METHODS} for _ in range(REPEATS)]
    medians = {method: sorted(run[method] for run in runs)[REPEATS // 2] for method in METHODS}
    error_of, least = errors(folder)
    for method, title in METHODS.items():
        (seconds, peak), error = medians[method], error_of[method]
        speed_up = medians["svd"][0] / seconds
        cells = [change, title, format_seconds(seconds), f"{speed_up:.2g}×", f"{error:.4g}"]
        cells += [f"{max(0, error / least - 1):.3%}", format_bytes(peak)]
        yield f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    if len(sys.argv) == 2:
        with tempfile.TemporaryDirectory() as scratch:
            print(*rows(sys.argv[1], Path(scratch)), sep="\n")
    elif sys.argv[1] in CHANGES:
        CHANGES[sys.argv[1]](Path(sys.argv[2]))
    else:
        print(once(sys.argv[1], Path(sys.argv[2])))
