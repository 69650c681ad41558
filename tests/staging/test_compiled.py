"""`compile=True`, and Derivant inside the user's own `torch.compile` and training framework."""

import copy
import logging
import subprocess
import sys
import warnings

import pytest
import torch
from kits import TORCH
from oracles import close
from test_traced_operators import cancelling, mlp, step
from torch import nn

import derivant as dv


@pytest.fixture
def graphs(monkeypatch):
    """Those that reach the compiler. It traces both passes, and generates no code."""
    seen, original = [], torch.compile
    torch.compiler.reset()

    def backend(graph, inputs):
        seen.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    monkeypatch.setattr(torch, "compile", lambda f, options=None: original(f, backend=backend))
    return seen


def penalty(model, quantity="trace", **options):
    def loss(x):
        J = dv.jacobian(model, x, batched=True, **options)
        return (J.value.square().sum(1) + getattr(J, quantity)()).sum() / len(x)

    return loss


def test_with_the_real_compiler():
    model = mlp(2, 8, 2)
    loss = penalty(model, "squared_norm")
    compiled = dv.simplify(loss, compile=True)
    for seed in range(2):
        x = TORCH.random(5, 2, seed=seed)
        close(step(compiled, model, x), step(loss, model, x))


def test_the_real_compiler_keeps_saved_views_of_one_tensor():
    """A Gram form of the first layer saves the cotangents as a stack and as a matrix."""
    model, x = mlp(784, 256, 256, 10), TORCH.random(64, 784)
    loss = penalty(model, "squared_norm")
    close(step(dv.simplify(loss, compile=True), model, x), step(loss, model, x))


def test_a_step_is_one_graph_and_sizes_need_one_more(graphs):
    model = mlp(3, 8, 8, 3)
    loss = penalty(model)
    compiled = dv.simplify(loss, compile=True)
    for size in 20, 20, 21, 22, 5, 64, 3, 8, 30:
        x = TORCH.random(size, 3)
        close(step(compiled, model, x), step(loss, model, x))
        assert len(graphs) == (1 if size in (20, 21) else 2)


def test_the_marks_of_a_compiler_cost_no_trace():
    x, simple = torch.ones(4), dv.simplify(torch.sin)
    simple(x)
    torch._dynamo.mark_dynamic(x, 0)
    assert vars(x) and torch.equal(simple(x), x.sin())
    assert len(repr(simple).splitlines()) == 1


def test_a_compiler_that_starts_again_for_each_size_is_not_asked_again(graphs):
    model = nn.Sequential(nn.Conv1d(1, 2, 2), nn.Tanh()).double()

    def loss(x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].square().mean()

    compiled = dv.simplify(loss, compile=True)
    with warnings.catch_warnings(action="ignore"):
        for size in range(2, 14):
            x = TORCH.random(size, 1, 4)
            close(step(compiled, model, x), step(loss, model, x))
    assert len(graphs) <= 5
    dv.simplify(torch.sin, compile=True)(x)
    assert "sin" in graphs[-1].code


def test_one_fresh_dropout_mask_serves_value_and_derivative(graphs):
    both = lambda x: ((J := dv.jacobian(nn.functional.dropout, x)).value, J.diagonal())
    compiled = dv.simplify(both, compile=True)
    first, second = (compiled(torch.ones(50)) for _ in range(2))
    assert torch.equal(*first) and torch.equal(*second) and not torch.equal(first[0], second[0])


def test_statistics_loops_and_probes(graphs):
    results, x = [], TORCH.random(6, 5)
    for wrap in (lambda f: f), lambda f: dv.simplify(f, compile=True):
        torch.manual_seed(0)
        norm, model = nn.BatchNorm1d(5).double(), mlp(5, 7, 5)

        def loss(x, norm=norm, model=model):
            J = dv.jacobian(model, norm(x), batched=True, memory="6kB")
            estimate = J.estimate("trace", probes=1, seed=torch.default_generator)
            return J.squared_norm(route="stream"), estimate.value

        loss = wrap(loss)
        results.append(
            [*step(loss, model, x), *step(loss, model, x), *TORCH.flat(norm.state_dict())]
        )
    close(*results)
    assert graphs


def test_a_guard_still_falls_back(graphs):
    model, x = mlp(24, 2, 24).float(), torch.randn(5, 24)
    norm = lambda x: dv.jacobian(model, x, batched=True).squared_norm(route="contract")
    (compiled := dv.simplify(norm, compile=True))(x)
    model.load_state_dict(cancelling().state_dict())
    exact = TORCH.jacobian(copy.deepcopy(model).double(), x.double(), batched=True)
    with pytest.warns(RuntimeWarning, match="took the slower"):
        close(TORCH.numpy(compiled(x)), (exact**2).sum((1, 2)), 1e-2)


def test_under_a_transform_it_runs_uncompiled(graphs):
    loss, x = penalty(mlp(2, 4, 2)), TORCH.random(3, 2)
    found = torch.func.grad(dv.simplify(loss, compile=True))(x)
    close(TORCH.numpy(found), TORCH.numpy(TORCH.grad(loss, x)))
    assert not graphs


def test_without_a_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", str(tmp_path / "missing"))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    program = (
        "import torch, derivant as dv\n"
        "g = dv.simplify(lambda x: dv.jacobian(torch.sin, x).trace(), compile=True)\n"
        "print(g(torch.zeros(3)).item(), g(torch.zeros(3)).item())"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.split() == ["3.0", "3.0"], done.stderr
    assert done.stderr.count("compile=True runs uncompiled") == 1 and "compiler" in done.stderr


def _members(model, x):
    J = dv.jacobian(model, x, batched=True, memory="6kB")
    parts = J.squared_norm(route="stream"), J.T @ J.value, J.H.trace(), J.value * J.shape[0]
    return *parts, J.estimate("trace", seed=0).value, [block for _, block in J.columns()]


CALLS = {
    "members": _members,
    "hessian": lambda model, x: dv.hessian(lambda x: model(x)[:, 0], x, batched=True).trace(),
    "laplacian": lambda model, x: dv.laplacian(model, x, batched=True).laplacian,
    "simplify": lambda model, x: dv.simplify(penalty(model))(x),
    "derivative": lambda model, x: dv.derivative(lambda t: model(t.expand(5)), 2)(x[:, 0]),
    "map": lambda model, x: dv.ragged.map(model, [x[:2], x[2:]]),
}


@pytest.mark.parametrize("name", CALLS)
def test_inside_the_users_compiled_step(name, graphs, caplog):
    model = mlp(5, 7, 5)

    def train(x):
        results = TORCH.floating(CALLS[name](model, 2 * x.sin()))
        loss = sum(y.square().sum() for y in results)
        return loss, torch.autograd.grad(loss, model[0].weight)

    compiled, logger = torch.compile(train), logging.getLogger("torch._dynamo")
    logger.addHandler(caplog.handler)
    try:
        with warnings.catch_warnings(record=True) as said:
            for seed in range(3):
                x = TORCH.random(6, 5, seed=seed)
                close(TORCH.flat(compiled(x)), TORCH.flat(train(x)))
    finally:
        logger.removeHandler(caplog.handler)
    assert graphs and not [x.message for x in caplog.records if x.levelno >= logging.WARNING]
    assert [str(w.message) for w in said if "derivant" in f"{w.filename}{w.message}".lower()] == []
    assert not any("derivant" in (node.stack_trace or "") for g in graphs for node in g.graph.nodes)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_lightning(precision, traces, tmp_path):
    import lightning

    class Regularised(lightning.LightningModule):
        def __init__(self, wrap):
            super().__init__()
            torch.manual_seed(0)
            self.net, self.strength, self.loss = mlp(3, 8, 3).float(), 0.1, wrap(self._loss)

        def _loss(self, x):
            J = dv.jacobian(self.net, x.to(self.device), batched=True)
            return (J.value - x).square().mean() + self.strength * J.squared_norm().mean()

        def training_step(self, x):
            self.log("loss", loss := self.loss(x))
            return loss

        def validation_step(self, x):
            self.log("validation", self.loss(x), batch_size=len(x))

        def on_train_epoch_end(self):
            self.strength = 0.2

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    batches = torch.utils.data.DataLoader(torch.randn(22, 3), 4)
    models, scores = [Regularised(dv.simplify), Regularised(lambda f: f)], []
    for model in models:
        trainer = lightning.Trainer(
            max_epochs=3,
            precision=precision,
            accelerator="cpu",
            default_root_dir=tmp_path,
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )
        trainer.fit(model, batches, batches)
        scores.append(trainer.validate(model, batches, verbose=False)[0]["validation"])
    tolerance = 1e-5 if precision == "32-true" else 2e-2
    close(*(TORCH.flat(model.state_dict()) for model in models), tolerance)
    close(*scores, tolerance)
    assert len(traces) <= 8
