"""Several devices and processes, on loopback. Results equal those of one process."""

import multiprocessing
import os
import socket
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from distributed import Client, LocalCluster
from kits import TORCH, random
from oracles import close

import derivant as dv

SCRIPTS = Path(__file__).parents[1] / "cluster"
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}


def run(script, *each):
    processes = [
        subprocess.Popen(
            [sys.executable, SCRIPTS / script, *map(str, arguments)],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env=os.environ | LOOPBACK,
        )
        for arguments in each
    ]
    try:
        for process in processes:
            printed = process.communicate(timeout=400)[0]
            assert process.returncode == 0 and "passed" in printed, printed[-4000:]
    finally:
        for process in processes:
            process.kill()


def test_forced_host_devices():
    run("on_a_mesh.py", [])


def test_jax_explicit_axes_and_shard_map():
    run("on_typed_axes.py", [])


@pytest.mark.parametrize("part", ["nnx", "others"])
def test_the_jax_catalogue_on_explicit_axes_and_in_shard_map(part):
    run("on_typed_axes.py", [part])


def test_two_jax_processes():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    run("on_a_mesh.py", [0, port], [1, port])


def test_two_gloo_ranks(tmp_path):
    run("on_ranks.py", [0, tmp_path / "store"], [1, tmp_path / "store"])


def test_devices_of_the_wrong_kind(kit):
    with pytest.raises(dv.DerivantError, match=r"devices is a list.*\n.*\n.*pass a (mesh|process)"):
        dv.jacobian(kit.xp.sin, kit.random(2), devices=[0, 1])


def test_a_dask_cluster_that_loses_a_worker(tmp_path):
    items = [random(2 + i % 5, 3, seed=i) for i in range(20)]

    def f(x, marker=tmp_path / "lost"):
        if len(x) == 4 and not marker.exists():
            marker.touch()
            os._exit(1)
        return x.sum(0)

    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    options |= {"n_workers": 2, "local_directory": tmp_path, "silence_logs": 50}
    with LocalCluster(**options) as cluster, Client(cluster) as client:
        executor = client.get_executor()
        close(np.array(dv.ragged.map(f, items, executor=executor)), [x.sum(0) for x in items])
        assert (tmp_path / "lost").exists()
        found = dv.ragged.svd(list(map(TORCH.array, items)), 2, executor=executor)
        close(TORCH.flat(found), TORCH.flat(dv.ragged.svd(list(map(TORCH.array, items)), 2)))
        with pytest.raises(dv.DerivantError, match=r"get_executor\(\)"):
            dv.ragged.svd(items, executor=client)
        spare = client.get_executor()
        executor.shutdown()
        with pytest.raises(dv.DerivantError, match="shut down"):
            dv.ragged.svd(items, executor=executor)
    with pytest.raises(dv.DerivantError, match="shut down"):
        dv.ragged.svd(items, executor=spare)


def test_a_pool_of_processes():
    layer, items = torch.nn.Linear(2, 2), [torch.ones(n, 2) for n in (1, 2)]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        with pytest.raises(dv.DerivantError, match="gradients cannot flow back"):
            dv.ragged.map(layer, items, executor=executor)
        with torch.no_grad():
            found = dv.ragged.map(layer, items, executor=executor)
        close(TORCH.flat(found), TORCH.flat([*map(layer, items)]), 1e-6)
        with pytest.raises(dv.DerivantError, match="shut down or broken"):
            dv.ragged.map(os._exit, [1], executor=executor)


def test_an_executor_that_is_shut_down_midway():
    executor = ThreadPoolExecutor(1)
    with pytest.raises(dv.DerivantError, match="shut down"):
        dv.ragged.map(
            lambda _: executor.shutdown(False, cancel_futures=True), range(9), executor=executor
        )
