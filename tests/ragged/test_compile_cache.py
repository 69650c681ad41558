"""`dv.enable_compile_cache`, in processes of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import derivant as dv
from derivant._util.store import Store

CODE = """
import sys, jax, numpy as np, derivant as dv
jax.numpy.zeros(1)
dv.enable_compile_cache(sys.argv[1], limit=sys.argv[2])
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event.split("/")[-1]))
items = [jax.device_put(np.ones(n, "float32")) for n in range(2, 6)]
sums, _ = [dv.ragged.map(f, items) for f in (lambda x: x.sum(), lambda x: x.cumsum())]
assert [float(y) for y in sums] == [2, 3, 4, 5]
print(events.count("compile_requests_use_cache") - events.count("cache_hits"))
"""


def start(folder, limit="1GB", prefix=()):
    command = [*prefix, sys.executable, "-c", CODE, str(folder), limit]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def compiles(process, warning=None):
    out, err = process.communicate(timeout=300)
    assert process.returncode == 0, err
    assert warning in err if warning else "Warning" not in err
    return int(out)


def test_its_life(tmp_path):
    folder = tmp_path / "cache"
    assert sum(map(compiles, [start(folder), start(folder)])) >= 2
    assert folder.stat().st_mode & 0o777 == 0o700

    first, second = sorted(folder.glob("derivant-jax/*.program"))
    first.write_bytes(first.read_bytes()[:100])
    (folder / "derivant-jax/total").write_text("")
    assert compiles(start(folder)) == 1

    for path in folder, *folder.rglob("*"):
        path.chmod(0o500)
    # Root would write there all the same.
    prefix = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    assert compiles(start(folder, prefix=prefix), "new programs are not kept") == 0

    limit = max(first.stat().st_size, second.stat().st_size) + 500
    compiles(start(tmp_path / "small", str(limit)))
    assert len(list(tmp_path.glob("small/derivant-jax/*.program"))) == 1


def test_only_its_own_entries_are_deleted(tmp_path):
    code = """
import os, sys, jax, torch, derivant as dv
print(dv.enable_compile_cache(sys.argv[1], limit=10), os.environ["TORCHINDUCTOR_CACHE_DIR"])
jax.numpy.ones(3) + 1
"""
    run = lambda: subprocess.check_output([sys.executable, "-c", code, tmp_path], text=True)
    theirs = ["notes", "torch/hub/model.pt", "jax/data-cache", "jax/a.program"]
    for name in theirs:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("the user's own")
    folder, builds = map(Path, run().split())
    assert folder == tmp_path and builds.is_relative_to(tmp_path)
    (builds / "kernel.so").write_bytes(bytes(11))
    run()
    assert not (builds / "kernel.so").exists()
    assert all((tmp_path / name).read_text() == "the user's own" for name in theirs)


def test_the_least_recently_used_go_first_and_writes_seldom_list_the_folder(tmp_path, monkeypatch):
    store, listings, glob = Store(tmp_path, 1000 * 100, writable=True), [], Path.glob
    monkeypatch.setattr(Path, "glob", lambda *args: listings.append(1) or glob(*args))
    store.put("favourite", b"f" * 96)
    for i in range(2000):
        store.put(str(i), bytes(96))
        assert store.get("favourite") == b"f" * 96
    assert len(listings) <= 12
    assert 900 <= len(list(tmp_path.glob("*.program"))) <= 1000
    assert store.get("0") is None and store.get("1999") == bytes(96)


def test_it_may_be_deleted_while_in_use(tmp_path):
    code = """
import shutil, sys, jax, derivant as dv
shutil.rmtree(dv.enable_compile_cache(sys.argv[1]))
jax.numpy.ones(3) + 1
dv.enable_compile_cache(sys.argv[1])
"""
    subprocess.run([sys.executable, "-c", code, tmp_path / "cache"], check=True)
    assert list(tmp_path.glob("cache/derivant-jax/*.program"))


def test_bad_folders(tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "open").mkdir()
    (tmp_path / "open").chmod(0o777)
    (tmp_path / "taken/derivant-jax").mkdir(parents=True)
    (tmp_path / "taken/derivant-jax/notes").touch()
    for path, options, message in [
        ("file", {}, "not a folder"),
        ("open", {}, "other users can write"),
        ("taken", {}, "files that Derivant did not put there"),
        ("new", {"limit": "lots"}, "limit='lots'"),
    ]:
        with pytest.raises(dv.DerivantError, match=message):
            dv.enable_compile_cache(tmp_path / path, **options)
