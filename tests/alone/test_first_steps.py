"""What a new user of PyTorch does first. `run` copies the README and the examples beside this."""

import re
from importlib import import_module
from pathlib import Path

import torch

import derivant as dv


def test_the_readme(capsys):
    names = {}
    for block in re.findall(r"```python\n(.*?)```", Path("README.md").read_text("utf-8"), re.S):
        exec(compile(block, "README.md", "exec"), names)
    printed = capsys.readouterr().out
    assert all(part in printed for part in ("contract", "correct: ", "saved for backward"))
    assert names["model"][0].weight.grad.abs().max() > 0
    assert "scores" in Path("gradient.html").read_text("utf-8")


def test_a_penalty_trains_on_distilgpt2(monkeypatch):
    monkeypatch.syspath_prepend("examples")
    example = import_module("gpt2_block")
    block, tokens = example.load()
    plain = lambda token: torch.func.jacrev(block)(token).square().sum()
    penalty = lambda: sum(plain(token).item() for token in tokens) / len(tokens)
    before = penalty()

    found, expected = dv.jacobian(block, tokens, batched=True).squared_norm()[0], plain(tokens[0])
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=0)
    ours, theirs = (torch.autograd.grad(norm, block.c_fc.weight)[0] for norm in (found, expected))
    assert (ours - theirs).norm() < 1e-3 * theirs.norm()

    example.train(block, tokens)
    assert penalty() < 0.9 * before
