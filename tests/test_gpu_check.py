"""The command for a real GPU is rehearsed, so that it works on the day that there is one.

What only a GPU's branch does is rehearsed in tests/mock_gpu.
"""

import json
import re
import sys

import pytest

from benchmarks.gpu import parts, workloads
from benchmarks.gpu.__main__ import main

EMULATED = "cuda -emulate"


def check(monkeypatch, path, *words):
    monkeypatch.setattr(sys, "argv", ["gpu", *words, "--seconds=0", f"--output={path}"])
    return main(), json.loads(path.read_text())


@pytest.mark.parametrize("job", workloads.jobs())
def test_every_job_agrees_with_pytorch(job):
    pytest.importorskip("torch")
    assert parts.run(job, EMULATED, 0, 64)["outcome"] == "right"


def test_the_pieces_have_every_job_and_every_file_with_tests_for_a_gpu():
    assert sorted(parts.PARTS) == sorted([*workloads.jobs(), *parts.TESTS, "calls"])
    for path in (parts.ROOT / "tests").rglob("test_*.py"):
        if re.search(r"def test_\w+\([^)]*\b(gpu|card)\b[^)]*\):", path.read_text()):
            name = str(path.relative_to(parts.ROOT))
            owners = [
                arguments
                for arguments in parts.TESTS.values()
                if name.startswith(tuple(arguments)) and f"--ignore={name}" not in arguments
            ]
            assert len(owners) == 1, name


def test_parts_add_up_and_one_that_fails_or_overruns_costs_only_itself(monkeypatch, tmp_path):
    path, target = tmp_path / "out", f"--target={EMULATED}"
    assert check(monkeypatch, path, "test-random", "--limit=0.01", target)[0]
    monkeypatch.setenv("CXX", "false")
    failed, results = check(monkeypatch, path, "transpose", "calls", target)
    assert failed and [x["failed"] for x in results.values()] == [True, True, False]
    assert results["test-random"]["outcome"].startswith("out of time")
    assert "could not build" in results["transpose"]["log"]


def test_without_a_gpu_each_part_is_skipped_with_the_reason(monkeypatch, tmp_path):
    failed, results = check(monkeypatch, tmp_path / "out", "--target=cuda -device=99")
    assert not failed and list(results) == parts.PARTS
    assert all(re.match(r"skipped: .*(driver|GPU|pycuda)", x["outcome"]) for x in results.values())
