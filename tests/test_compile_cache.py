"""`dv.enable_compile_cache`, in processes of its own."""

import os
import subprocess
import sys

import pytest

import derivant as dv

CODE = """
import sys, jax, numpy as np, derivant as dv
jax.numpy.zeros(1)
dv.enable_compile_cache(sys.argv[1], limit=sys.argv[2])
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event.split("/")[-1]))
items = [jax.device_put(np.ones(n, "float32")) for n in range(2, 6)]
found = [dv.ragged.map(f, items) for f in (lambda x: x.sum(), lambda x: x.cumsum())]
assert [float(y) for y in found[0]] == [2, 3, 4, 5]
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

    first, second = sorted(folder.glob("jax/*-cache"))
    first.write_bytes(first.read_bytes()[:100])
    second.with_name(second.name.replace("-cache", "-atime")).unlink()
    assert compiles(start(folder)) == 1

    for path in folder, *folder.rglob("*"):
        path.chmod(0o500)
    # Root would write there all the same.
    prefix = ["setpriv", "--bounding-set=-dac_override"] * (os.geteuid() == 0)
    assert compiles(start(folder, prefix=prefix), "new programs are not kept") == 0

    limit = max(first.stat().st_size, second.stat().st_size) + 500
    compiles(start(tmp_path / "small", str(limit)))
    assert len(list(tmp_path.glob("small/jax/*-cache"))) == 1


def test_torch_compile_is_pointed_at_it(tmp_path):
    code = """
import os, sys, torch, derivant as dv
print(dv.enable_compile_cache(sys.argv[1], limit=10), os.environ["TORCHINDUCTOR_CACHE_DIR"])
"""
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/old").write_bytes(bytes(11))
    printed = subprocess.check_output([sys.executable, "-c", code, tmp_path], text=True)
    assert printed.split() == [str(tmp_path), str(tmp_path / "torch")]
    assert not (tmp_path / "torch/old").exists()


def test_bad_folders(tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "open").mkdir()
    (tmp_path / "open").chmod(0o777)
    for path, options, message in [
        ("file", {}, "not a folder"),
        ("open", {}, "other users can write"),
        ("new", {"limit": "lots"}, "limit='lots'"),
    ]:
        with pytest.raises(dv.DerivantError, match=message):
            dv.enable_compile_cache(tmp_path / path, **options)
