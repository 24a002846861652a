"""Every row of the CPUs' tables is reached by a default schedule, and is exact where it can run."""

import os
import platform
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import targets
import te
from targets.llvm.instructions import TABLE
from targets.target import parse_target
from tests.fuzz import aarch64
from tests.helpers import run_script
from tests.narrow_products import built_by_default, check, convolution, default_schedule, matmul

X86, ARM = "llvm -mtriple=x86_64-linux-gnu -mcpu=", f"{aarch64.GENERIC} -mcpu="
AMX = X86 + "icelake-server -mattr=+avx512bf16,+amx-int8,+amx-bf16 -threads=2"
# 70,000 terms of 255 × -128 wrap around, as the formula does.
LONG, DEEP, TILED = (3, 17, 70_000), (2, 64, 1000), (67, 80, 256)


def rows_of_a_matrix(m, k, matrix, vector):
    """Each byte of the matrix is used once, so it is not worth widening in memory."""
    A, V = te.placeholder((m, k), matrix, "A"), te.placeholder((k,), vector, "V")
    r = te.reduce_axis((0, k))
    return [A, V, te.compute((m,), lambda i: te.sum(A[i, r].astype("int32") * V[r], r))]


CASES = [
    ("vpdpbusd", X86 + "cascadelake", lambda: matmul(*LONG, "uint8", "int8", True)),
    ("vpdpbusd", X86 + "cascadelake", lambda: matmul(*TILED, "int8", "int8")),
    ("vpdpbusd", X86 + "alderlake", lambda: convolution(9, 6, 24, "uint8", "uint8", (3, 100))),
    ("vpdpwssd", X86 + "cascadelake", lambda: matmul(*TILED, "int16", "int16")),
    ("vpdpwssd", X86 + "alderlake", lambda: matmul(*DEEP, "int16", "int16", True)),
    ("vpmaddwd", X86 + "x86-64-v4", lambda: matmul(*TILED, "int16", "int16")),
    ("vpmaddwd", X86 + "haswell", lambda: matmul(*LONG, "uint8", "int8", True)),
    ("vpmaddwd", X86 + "x86-64", lambda: convolution(9, 6, 24, "int8", "int8", (-5, 0))),
    ("vpmaddwd", X86 + "x86-64-v4", lambda: rows_of_a_matrix(64, 4096, "int8", "int8")),
    ("vpmaddwd", X86 + "haswell", lambda: rows_of_a_matrix(64, 4096, "uint8", "int8")),
    ("vpmaddwd", X86 + "x86-64", lambda: rows_of_a_matrix(64, 4096, "uint8", "uint8")),
    ("vpmaddubsw", X86 + "x86-64-v4", lambda: matmul(*DEEP, "int8", "uint4", True)),
    ("vpmaddubsw", X86 + "haswell", lambda: matmul(*TILED, "int8", "uint4", True)),
    (
        "vdpbf16ps",
        X86 + "znver4 -mattr=+avx512bf16",
        lambda: matmul(*TILED, "bfloat16", "bfloat16"),
    ),
    ("vfmadd", X86 + "haswell", lambda: matmul(*TILED, "float16", "float16")),
    ("tdpbusd", AMX, lambda: matmul(*TILED, "uint8", "int8", True)),
    ("tdpbf16ps", AMX, lambda: matmul(*TILED, "bfloat16", "bfloat16")),
    ("sdot", ARM + "neoverse-n1", lambda: matmul(*LONG, "int8", "int8", True)),
    ("udot", ARM + "neoverse-n1", lambda: matmul(*TILED, "uint8", "uint8")),
    ("usdot", aarch64.WITH_I8MM, lambda: matmul(1, 64, 70_000, "uint8", "int8", True)),
    ("fmla", ARM + "generic", lambda: matmul(*TILED, "bfloat16", "bfloat16")),
    ("smmla", aarch64.WITH_I8MM, lambda: matmul(*TILED, "int8", "int8")),
    ("ummla", aarch64.WITH_I8MM, lambda: matmul(8, 16, 70_000, "uint8", "uint8", True)),
    ("usmmla", aarch64.WITH_I8MM, lambda: convolution(12, 16, 24, "uint8", "int8", (3, 0))),
    ("usmmla", aarch64.WITH_I8MM, lambda: matmul(*TILED, "int8", "uint8")),
]


@pytest.mark.parametrize(("name", "target", "declare"), CASES)
def test_a_default_schedule_reaches_the_instruction_and_is_exact(name, target, declare):
    built = built_by_default(args := declare(), target)
    # Without AVX there is no "v", and the signs of AMX go by which factor has the rows.
    pattern = name.removeprefix("v").replace("tdpbusd", "tdpb(us|su)d")
    assert re.search(rf"\sv?{pattern}", built.kernel.source("asm"))
    if aarch64.is_emulated(target) and aarch64.missing_tools():
        pytest.skip(aarch64.missing_tools())
    if not aarch64.is_emulated(target) and not parse_target(target).runs_here:
        pytest.skip(f"needs hardware with {name}")
    check(built, args)


def test_every_row_has_a_case():
    for row in (x for rows in TABLE.values() for x in rows):
        devices = (parse_target(target) for name, target, _ in CASES if name == row.name)
        tables = (x for cpu in devices for x in (cpu.lane_instructions, cpu.tile_instructions))
        used = [x for table in tables for x in table.values()]
        assert row in used, row


def test_a_row_that_has_never_run_is_used_only_if_the_target_asks_for_it(monkeypatch):
    features = parse_target(AMX).features
    monkeypatch.setattr("targets.llvm.description._host_features", lambda: features)
    if parse_target("llvm").architecture != "x86_64":
        pytest.skip("needs hardware of x86-64")
    plain, asking = parse_target("llvm"), parse_target("llvm -mattr=+amx-int8")
    assert not plain.tile_instructions
    assert [x.name for x in asking.tile_instructions.values()] == ["tdpbusd"]
    assert plain.identity != asking.identity


@pytest.mark.parametrize("mattr", ["+avx9", "-avx2", "avx2", "+i8mm"])
def test_a_feature_that_no_instruction_needs_is_refused(mattr):
    with pytest.raises(targets.TargetError, match=r"-mattr cannot take .*\+amx-bf16"):
        parse_target(f"{X86}haswell -mattr={mattr}")


def test_a_cpus_nearest_target_has_its_instructions():
    cpu = parse_target("llvm")
    assert parse_target(cpu.nearest_target).lane_instructions == cpu.lane_instructions


@pytest.mark.skipif("avx512bf16" not in parse_target("llvm").features, reason="needs hardware")
def test_the_bfloat16_instruction_takes_denormals_for_zero():
    args = matmul(16, 16, 64, "bfloat16", "bfloat16")
    kernel = targets.build(default_schedule(args, "llvm"), args)
    tiny, huge = np.full((16, 64), 2.0**-130, "bfloat16"), np.full((64, 16), 2.0**100, "bfloat16")
    assert not kernel(tiny, huge).any()
    assert (kernel(tiny * 16, huge) == 64 * 2.0**-26).all()


@pytest.fixture
def amx_stand_in(tmp_path, monkeypatch):
    """The start of a script in which kernels for `AMX` run, on a CPU that lacks it."""
    features = parse_target("llvm").features
    if platform.machine() != "x86_64" or "amx-tile" in features or "avx512bf16" not in features:
        pytest.skip("needs hardware with AVX-512 BF16, but without AMX")
    if not shutil.which("gcc"):
        pytest.skip("needs gcc")
    library, source = tmp_path / "amx.so", Path(__file__).with_name("amx.c")
    options = "-O2", "-shared", "-fPIC", "-ftls-model=initial-exec"
    subprocess.run(["gcc", *options, source, "-o", library], check=True)
    monkeypatch.setenv("LD_PRELOAD", os.fspath(library))
    return f"""
        import ctypes
        from tests.narrow_products import *
        targets.llvm.cpu.Cpu.check_runs_here = lambda self: None
        def counter(name):
            return ctypes.c_long.in_dll(ctypes.CDLL(None), name).value
        def build(args):
            return built_by_default(args, {AMX!r})
    """


def test_amx_code_is_exact_on_a_stand_in_in_every_thread(amx_stand_in):
    script = """
        for args in [
            matmul(256, 256, 512, "uint8", "int8", True),
            matmul(67, 80, 250, "int8", "int8"),
            matmul(50, 40, 1200, "bfloat16", "bfloat16"),
            convolution(28, 24, 32, "uint8", "uint8", (3, 100)),
        ]:
            before = counter("amx_products")
            check(build(args), args)
            assert counter("amx_products") > before
        print(counter("amx_configured_threads"))
    """
    assert run_script(amx_stand_in + script) == "2\n"


def test_a_refusal_of_amx_is_an_error(amx_stand_in, monkeypatch):
    monkeypatch.setenv("AMX_REFUSED", "1")
    script = """
        args = matmul(64, 64, 256, "uint8", "int8")
        try:
            check(build(args), args)
        except targets.TargetError as error:
            print(error)
    """
    assert "does not let this process use AMX" in run_script(amx_stand_in + script)
