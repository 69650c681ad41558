"""Hosts unlike this one: a narrow encoding, and limits on memory."""

import io
from contextlib import redirect_stdout

import pytest

import derivant as dv
from derivant._backends.devices import control_group_limits


@pytest.mark.parametrize("encoding", ["cp1252", "ascii", "utf-8"])
def test_every_report_prints(kit, encoding):
    x, f = kit.random(3), lambda x: dv.label(kit.xp.sin(x), "波").sum()
    reports = [
        dv.check(kit.custom(kit.xp.sin, lambda x, u: (u,)), x),
        dv.jacobian(f, x).plan(),
        dv.memory(f, x),
        dv.grad_graph(f, x),
        dv.formula(f, x[0]),
        dv.simplify(f).plan(x),
        dv.ragged.plan(f, [x]),
        dv.bench({"波": f}, x, seconds=0),
    ]
    with pytest.raises(dv.DerivantError) as raised:
        dv.jacobian(f, x).trace()
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), encoding, write_through=True)) as stream:
        print(*reports, raised.value, sep="\n")
    printed = stream.buffer.getvalue().decode(encoding)
    expected = ["∂f[", "波"] if encoding == "utf-8" else ["df[", "\\u6ce2"]
    assert all(part in printed for part in expected)


@pytest.mark.parametrize(
    ("membership", "mount", "name"),
    [
        ("0::/jobs/job:7/step", "", "memory.max"),
        ("5:cpu:/other\n4:memory,blkio:/jobs/job:7/step", "memory", "memory.limit_in_bytes"),
    ],
)
def test_the_limits_of_enclosing_control_groups_are_seen(tmp_path, membership, mount, name):
    (tmp_path / "proc/self").mkdir(parents=True)
    assert not list(control_group_limits(tmp_path))
    (tmp_path / "proc/self/cgroup").write_text(membership + "\n")
    limits = {"": "9000", "jobs/job:7": "4000", "jobs/job:7/step": "max", "other": "10"}
    for group, limit in limits.items():
        (folder := tmp_path / "sys/fs/cgroup" / mount / group).mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(limit + "\n")
    assert list(control_group_limits(tmp_path)) == [4000, 9000]
