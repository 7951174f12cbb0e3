"""The limits that containers and batch systems set, in made-up file trees."""

import psutil
import pytest

from dolfinx_nn._mpi import memory

V1 = "memory.limit_in_bytes"


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": 1000}),
        ("0::/", {"memory.max": 1000}),
        (
            "5:cpu,cpuacct:/other\n4:memory:/slurm/job:7\n0::/",
            {f"memory/slurm/job:7/{V1}": 1000, f"memory/other/{V1}": 1, f"memory/{V1}": 2**63},
        ),
        ("4:hugetlb,memory:/docker/3f2a", {f"memory/{V1}": 1000}),
    ],
)
def test_cgroup_limit(membership, files, tmp_path):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert min(memory.cgroup_limits(tmp_path)) == 1000


def test_processes_share_a_limit(monkeypatch):
    limit = 2 * (psutil.Process().memory_info().rss + 10**8)
    monkeypatch.setattr(memory, "cgroup_limits", lambda root: [limit])
    assert memory.available_memory(2) == pytest.approx(10**8, rel=0.1)
