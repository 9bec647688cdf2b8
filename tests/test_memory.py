"""The memory guard under a container's limit."""

import pytest

import bayesjax as bj
from bayesjax.runtime import memory

GROUPS = {
    "0::/pod/app": ("pod", "memory.max", "memory.current", "inactive_file"),
    "0::/": ("", "memory.max", "memory.current", "inactive_file"),
    # A container may see its own group at the root, under the host's name for it.
    "4:memory:/docker/abc": (
        "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file",
    ),
}  # fmt: skip


@pytest.mark.parametrize("membership", GROUPS)
def test_a_limit_counts_and_a_droppable_cache_does_not(membership, tmp_path, monkeypatch):
    folder, limit, usage, cache = GROUPS[membership]
    (group := tmp_path / "groups" / folder).mkdir(parents=True)
    (tmp_path / "own").write_text(f"1:cpu:/\n{membership}\n")
    (group / limit).write_text("1000000000\n")
    (group / usage).write_text("900000000\n")
    (group / "memory.stat").write_text(f"anon 1\n{cache} 200000000\n")
    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "own")
    monkeypatch.setattr(memory, "_GROUPS", tmp_path / "groups")
    memory.require_memory(2.9e8 / 8, "This", "")
    with pytest.raises(bj.Error, match=r"0\.4 GB of memory, and 0\.3 GB is free"):
        memory.require_memory(4e8 / 8, "This", "")
    (group / limit).write_text("max\n")
    memory.require_memory(4e8 / 8, "This", "")
