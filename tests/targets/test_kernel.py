"""Building for a target, and calling the result."""

import copy
import platform
import re

import numpy as np
import pytest

import schedules
import targets
import te
from targets import kernel as kernel_module
from targets.llvm import description, jit
from targets.target import parse_target
from tests.helpers import assert_same, build, matmul, run_script, whole_numbers

A = te.placeholder((4, 4), name="A")
B = te.compute((4, 4), lambda i, j: A[i, j] + A[j, i], name="B")
a = whole_numbers(4, 4)


@pytest.fixture(scope="module")
def symmetrize():
    return build([A], B)


@pytest.fixture
def torch():
    return pytest.importorskip("torch", reason="PyTorch is not installed")


def unaligned(x):
    moved = np.empty(x.nbytes + 1, "uint8")[1:].view(x.dtype).reshape(x.shape)
    moved[...] = x
    return moved


AWKWARD = {
    "unaligned": unaligned,
    "strided": lambda x: np.repeat(x, 2, axis=1)[:, ::2],
    "strided (strides (4, 16))": np.asfortranarray,
    "strided (strides (-16, 4))": lambda x: x[::-1].copy()[::-1],
    "read-only": lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
    "byte-swapped": lambda x: x.astype(x.dtype.newbyteorder()),
}


@pytest.mark.parametrize("kind", AWKWARD)
def test_awkward_arrays_are_right_as_inputs_and_refused_as_outputs(symmetrize, kind):
    assert_same(symmetrize(AWKWARD[kind](a)), a + a.T)
    assert_same(te.evaluate(B, {A: AWKWARD[kind](a)}), a + a.T)
    with pytest.raises(te.ArgumentError, match=re.escape(f"output 'B' is {kind}")):
        symmetrize(a, AWKWARD[kind](a))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([a.astype("float64")], "'A' is float64, expected float32"),
        ([a.view("int32")], "'A' is int32, expected float32"),
        ([a[:3]], "'A' has shape (3, 4), expected (4, 4)"),
        ([a.ravel()], "'A' has shape (16,), expected (4, 4)"),
        ([a, np.empty((4, 4))], "'B' is float64, expected float32"),
        ([a, a.tolist()], "output 'B' must be an array to fill, got list"),
        ([None], "'A' must be an array, got NoneType"),
        ([A], "'A' must be an array, got Tensor"),
        ([], "takes its inputs ['A'], or all of ['A', 'B'], but got 0 arguments"),
        ([a, a, a], "but got 3 arguments"),
    ],
)
def test_wrong_arguments_are_named(symmetrize, arguments, message):
    with pytest.raises(te.ArgumentError, match=re.escape(message)):
        symmetrize(*arguments)


@pytest.mark.parametrize("shift", [0, 1])
def test_an_input_may_overlap_the_output(symmetrize, shift):
    memory = np.concatenate([a, a])
    out = memory[shift : shift + 4]
    assert symmetrize(memory[:4], out) is out
    assert_same(out, a + a.T)


def test_outputs_come_in_order_and_may_not_overlap():
    C = te.compute((4, 4), lambda i, j: -B[i, j], name="C")
    kernel = targets.build(schedules.create_schedule(C), [C, A, B])
    assert_same(np.array(kernel(a)), np.array([-a - a.T, a + a.T]))
    out = np.empty_like(a)
    with pytest.raises(te.ArgumentError, match="outputs 'C' and 'B' overlap"):
        kernel(out, a, out)


@pytest.mark.parametrize("name", ["int", "a b", "*/", "größe", "", '%"\\\n\0'])
def test_any_name_will_do_even_twice(name):
    X, I = te.placeholder((te.var(name),), name=name), te.placeholder((2,), "int64", name)
    Y = te.compute((2,), lambda i: X[I[i]], name=name)
    Z = te.compute((2,), lambda i: -Y[i], name=name)
    kernel = targets.build(schedules.create_schedule(Z), [X, I, Z], name=name)
    assert kernel([1, 2, 3], [2, 0]).tolist() == [-3, -1]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "int8", "bool"])
def test_torch_tensors_are_used_in_place(torch, dtype):
    X = te.placeholder((4, 4), dtype)
    kernel = build([X], te.compute((4, 4), lambda i, j: X[j, i]))
    x = torch.tensor(a).to(getattr(torch, dtype))
    out = torch.zeros_like(x)
    assert kernel(x, out) is out
    assert torch.equal(out, x.T)
    assert_same(kernel(x.T), a.astype(dtype))
    _, arrays = kernel._prepare([x, out])
    assert [array.ctypes.data for array in arrays] == [x.data_ptr(), out.data_ptr()]
    assert_same(te.evaluate(te.constant(x)), a.astype(dtype))


def test_later_calls_with_plain_torch_tensors_need_no_dlpack(torch, symmetrize, monkeypatch):
    x, out = torch.nn.Parameter(torch.tensor(a)), torch.zeros(4, 4)
    with torch.no_grad():
        expected = symmetrize(x, torch.zeros(4, 4))
        assert torch.equal(symmetrize(x.T, out), expected)
        monkeypatch.setattr(torch.Tensor, "__dlpack__", None)
        assert symmetrize(x, out.zero_()) is out and torch.equal(out, expected)
        assert_same(symmetrize(x), expected.numpy())
    out.resize_(100)


def test_torch_tensors_that_are_not_plain_memory_are_refused(torch, symmetrize):
    symmetrize(torch.ones(4, 4))
    with pytest.raises(te.ArgumentError, match=r"'A' cannot be read .*resolve_neg"):
        symmetrize(torch._neg_view(torch.ones(4, 4)))
    with pytest.raises(te.ArgumentError, match="'A' cannot be read as an array on the CPU"):
        symmetrize(torch.ones(4, 4).to_sparse())
    with pytest.raises(te.ArgumentError, match=r"'A' cannot be read .*detach"):
        symmetrize(torch.ones(4, 4, requires_grad=True))
    with pytest.raises(te.ArgumentError, match="'A' cannot be read as an array on the CPU"):
        symmetrize(torch.ones(4, 4, device="meta"))
    with pytest.raises(te.ArgumentError, match=r"'A' cannot be read .*resolve_neg"):
        symmetrize(torch.ones(4, 4, dtype=torch.complex64).conj().imag)


def identity(dtype):
    X = te.placeholder((te.var(),), dtype)
    return build([X], te.compute(X.shape, lambda i: X[i]))


@pytest.mark.parametrize(
    ("dtype", "fits", "does_not"),
    [("uint64", [2**64 - 1, 0], [-1]), ("int8", [], [1.5]), ("bool", [True], [2])],
)
def test_python_lists_are_taken_if_they_fit(dtype, fits, does_not):
    kernel = identity(dtype)
    assert_same(kernel(fits), np.array(fits, dtype))
    with pytest.raises(te.ArgumentError, match=dtype):
        kernel(does_not)


def test_any_dlpack_producer_will_do():
    class Foreign:
        def __init__(self, array):
            self.array, self.shape = array, list(array.shape)

        def __dlpack__(self, stream=None):
            return self.array.__dlpack__()

    assert_same(identity("float32")(Foreign(a[0])), a[0])


def test_a_deep_copy_outlives_its_kernel():
    assert_same(copy.deepcopy(build([A], B))(a), a + a.T)


def test_one_compilation_serves_every_size(monkeypatch):
    X, Y, Z = matmul(te.var("m"), te.var("n"), te.var("k"))
    s = schedules.create_schedule(Z)
    io, jo, ii, ji = s[Z].tile(*Z.op.axis, 3, 8)
    s[Z].reorder(io, jo, *Z.op.reduce_axis, ii, ji)
    s[Z].vectorize(ji)
    s[Z].parallel(s[Z].fuse(io, jo))
    kernel = targets.build(s, [X, Y, Z], "llvm -threads=2")
    monkeypatch.delattr(jit, "object_code")
    monkeypatch.setattr(kernel_module, "_MAX_PLANS", 5)
    for m, n, k in np.ndindex(5, 4, 3):
        x, y = whole_numbers(m * m, k), whole_numbers(k, n**3)
        assert_same(kernel(x, y), x @ y)
        assert_same(kernel(x, y, np.full((m * m, n**3), np.nan, "float32")), x @ y)
    with pytest.raises(te.ArgumentError, match=r"'B' has shape \(5, 2\), expected \(3, 2\).*k=3"):
        kernel(whole_numbers(2, 3), whole_numbers(5, 2))
    with pytest.raises(te.ArgumentError, match=r"'A' has shape \(2,\), expected \(m, k\)"):
        kernel(whole_numbers(2), whole_numbers(2, 2))
    with pytest.raises(te.ArgumentError, match="'A' must be an array, got Tensor"):
        kernel(X, Y)


def test_sizes_may_follow_from_arithmetic_or_from_the_output():
    n, m = te.var("n"), te.var("m")
    X = te.placeholder((2 * n + 1,), name="X")
    kernel = build([X], te.compute((m, n - 1), lambda _, j: X[2 * j] / n, name="Y"))
    assert kernel([2, 0, 0, 0, 0], np.empty((3, 1), "float32")).tolist() == [[1]] * 3
    with pytest.raises(te.ArgumentError, match="size 'm' does not follow"):
        kernel([0] * 5)
    with pytest.raises(te.ArgumentError, match=r"'X' has shape \(4,\).* \(2 \* n \+ 1,\) with n=1"):
        kernel([0] * 4, np.empty((3, 0), "float32"))
    with pytest.raises(te.ArgumentError, match="extent n - 1 of 'Y' would be -1"):
        build([X], te.compute((n - 1,), lambda j: X[j], name="Y"))([0])


def test_a_size_that_only_an_unread_argument_has():
    unread = te.placeholder((te.var("n"),))
    kernel = build([A, unread], B)
    for n in (2, 3):
        assert_same(kernel(a, whole_numbers(n)), a + a.T)


def test_offsets_pass_two_to_the_31():
    X = te.placeholder((65536, 32769), "int8")
    Y = te.compute(X.shape, lambda i, j: X[i, j] + 1)
    Z = te.compute((2, 32769), lambda i, j: Y[i + 65534, j])
    s = schedules.create_schedule(Z)
    s[Y].fuse(*Y.op.axis)
    s[Y].compute_at(s[Z], s[Z].split(s[Z].fuse(*Z.op.axis), nparts=1)[0])
    x = np.zeros(X.shape, "int8")  # only the pages that are touched take memory
    x.flat[2147549183] = 6
    assert_same(targets.build(s, [X, Z])(x), x[-2:] + 1)


def test_work_on_constants_is_done_once():
    W = te.constant(a)
    T = te.compute((4, 4), lambda i, j: W[j, i] * 2)
    kernel = build([A], te.compute((4, 4), lambda i, j: A[i, j] + T[i, j]))
    values = kernel._routine.calls[0].constants[0]
    values.flags.writeable = True
    values[...] = np.nan
    assert_same(kernel(a), a + a.T * 2)


def sum_of_ramp(length):
    X, r = te.placeholder((), "int64"), te.reduce_axis((0, length))
    T = te.compute((length,), lambda i: X[()] + i)
    return build([X], te.compute((), lambda: te.sum(T[length - 1 - r], r)))


def test_a_register_tile_is_not_in_memory_when_scratch_has_filled_the_stack():
    X, k = te.placeholder((2, 512, 16)), te.reduce_axis((0, 512))
    Doubled = te.compute(X.shape, lambda i, r, j: 2 * X[i, r, j])
    Y = te.compute((2, 16), lambda i, j: te.sum(Doubled[i, k, j], axis=k))
    s = schedules.create_schedule(Y)
    s[Doubled].compute_at(s[Y], Y.op.axis[0])
    s[Y].reorder(k, Y.op.axis[1])
    s[Y].vectorize(Y.op.axis[1])
    kernel = targets.build(s, [X, Y])
    assert kernel.workspace_bytes == 0
    assert (kernel(np.ones(X.shape, "float32")) == 1024).all()


@pytest.mark.parametrize("dtype", ["int8", "float16", "float32", "float64"])
def test_the_terms_of_a_short_row_are_one_masked_load_where_masks_are_free(dtype):
    X, k = te.placeholder((5, 7), dtype), te.reduce_axis((0, 7))
    Y = te.compute((5,), lambda i: te.max(X[i, k], axis=k))
    s = schedules.create_schedule(Y)
    s[Y].vectorize(k)
    for cpu, is_masked in {"skylake-avx512": True, "haswell": False}.items():
        kernel = targets.build(s, [X, Y], f"llvm -mtriple=x86_64-linux-gnu -mcpu={cpu}")
        assert ("llvm.masked.load" in kernel.source("llvm")) == is_masked
    x = -np.arange(1, 36).reshape(5, 7).astype(dtype)
    assert_same(targets.build(s, [X, Y])(x), x.max(axis=1))


def test_scratch_too_large_for_the_stack_is_on_the_heap():
    assert sum_of_ramp(2**22)(1) == 2**21 * (2**22 + 1)


@pytest.mark.parametrize("length", [2**46, 2**56])
def test_scratch_too_large_for_memory_raises(length):
    with pytest.raises(MemoryError, match="intermediate tensors"):
        sum_of_ramp(length)(1)


def test_benchmark_runs_the_kernel_and_reports_its_samples(symmetrize):
    out = np.empty_like(a)
    timing = symmetrize.benchmark(a, out, seconds=0)
    assert_same(out, a + a.T)
    assert re.fullmatch(r"[\d.]+ [nµm]?s ± [\d.]+% \(3 samples\)", str(timing))


def tiled_matmul(target):
    X, Y, Z = matmul(12, 32, 64)
    s = schedules.create_schedule(Z)
    io, jo, ii, ji = s[Z].tile(*Z.op.axis, 6, 16)
    s[Z].reorder(io, jo, *Z.op.reduce_axis, ii, ji)
    s[Z].unroll(ii)
    s[Z].vectorize(ji)
    return targets.build(s, [X, Y, Z], target)


@pytest.mark.parametrize(
    ("options", "instruction", "count"),
    [
        ("-mtriple=x86_64-linux-gnu -mcpu=haswell", r"vfmadd\d+ps.*ymm", 12),
        ("-mtriple=x86_64-linux-gnu -mcpu=skylake-avx512", r"vfmadd\d+ps.*zmm", 6),
        ("-mtriple=aarch64-linux-gnu", r"fmla\s+v\d+\.4s", 24),
    ],
)
def test_a_register_tile_is_vector_fmas_on_every_cpu(options, instruction, count):
    kernel = tiled_matmul(f"llvm {options}")
    assert len(re.findall(instruction, kernel.source("asm"))) >= count
    assert re.search(r"llvm\.fm(a|uladd)\.v\d+f32", kernel.source("llvm"))


@pytest.mark.parametrize("reducer", ["sum", "max"])
def test_several_accumulators_cross_their_lanes_once(reducer):
    X, k = te.placeholder((3, 256)), te.reduce_axis((0, 256))
    Y = te.compute((3,), lambda i: getattr(te, reducer)(X[i, k], axis=k))
    s = schedules.create_schedule(Y)
    s[Y].vectorize(s[Y].split(k, 64)[1])
    x = whole_numbers(3, 256)
    assert_same(targets.build(s, [X, Y])(x), getattr(x, reducer)(axis=1))
    kernel = targets.build(s, [X, Y], "llvm -mtriple=x86_64-linux-gnu -mcpu=haswell")
    assert 1 <= kernel.source("asm").count("vextractf128") <= 3  # the rows may be unrolled


@pytest.mark.parametrize("triple", ["x86_64-linux-gnu", "aarch64-linux-gnu"])
def test_only_innermost_loops_start_on_a_cache_line(triple):
    X, k = te.placeholder((100, 100)), te.reduce_axis((0, 100))
    Y = te.compute((100,), lambda i: te.sum(X[i, k], axis=k))
    kernel = targets.build(schedules.create_schedule(Y), [X, Y], f"llvm -mtriple={triple}")
    assert len(re.findall(r"\.p2align\s+6", kernel.source("asm"))) == 1


def test_vector_exp_calls_no_library():
    def source(function):
        return build([A], te.compute((4, 4), lambda i, j: function(A[i, j])), lanes=4).source("asm")

    assert "sinf" in source(te.sin)
    assert "expf" not in source(te.exp)


def test_code_for_another_architecture_is_not_run():
    other = "aarch64" if platform.machine() == "x86_64" else "x86_64"
    with pytest.raises(targets.TargetError, match=f"code for {other}.* cannot run on this"):
        build([A], B, target=f"llvm -mtriple={other}-linux-gnu")(a)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the host is not x86-64")
def test_code_for_missing_features_is_not_run(monkeypatch):
    features = description._host_features() - {"avx512vnni"}
    monkeypatch.setattr(description, "_host_features", lambda: features)
    kernel = build([A], B, target="llvm -mcpu=cascadelake")
    for call in (kernel, kernel.benchmark):
        with pytest.raises(targets.TargetError, match=r"which lacks .*avx512vnni"):
            call(a)


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("opencl", "unknown target 'opencl'"),
        ("", "unknown target ''"),
        (None, "unknown target None"),
        ("llvm -O3", "option '-O3' is not one of -mcpu=..."),
        ("llvm -mcpu", "option '-mcpu' is not one of"),
        ("llvm -mcpu=z80", "CPU 'z80'; -mcpu can be native"),
        ("llvm -mtriple=mips-linux-gnu", "the architectures are x86_64 and aarch64"),
        ("llvm -mtriple=x86_64-pc-windows", "cross targets are for Linux"),
        *((f"llvm -threads={n}", "-threads must be a whole number") for n in (0, 257, "x")),
    ],
)
def test_bad_targets_are_refused(target, message):
    with pytest.raises(targets.TargetError, match=re.escape(message)):
        build([A], B, target=target)


def test_generic_means_the_baseline_even_on_a_new_cpu_that_llvm_calls_so(monkeypatch):
    unknown = jit.Machine("aarch64-unknown-linux-gnu", "generic", "+dotprod,+neon")
    monkeypatch.setattr(description, "host_machine", lambda: unknown)
    monkeypatch.setattr(description, "_host_features", lambda: frozenset({"dotprod", "neon"}))
    assert parse_target("llvm").features == {"dotprod", "neon"}
    assert parse_target("llvm -mcpu=generic").features == {"neon"}


def test_unknown_source_language_is_refused(symmetrize):
    with pytest.raises(targets.TargetError, match="there is no 'c' source"):
        symmetrize.source("c")


def test_code_finds_its_constants_when_the_free_pages_are_gigabytes_apart():
    answer = run_script("""
        import ctypes, mmap
        from targets.llvm import jit
        code = jit.object_code('''
            @table = internal constant [2 x i32] [i32 5, i32 7]
            define i32 @look_up(i32 %n) nounwind {
              %at = getelementptr i32, ptr @table, i32 %n
              %value = load i32, ptr %at
              ret i32 %value
            }''', jit.host_machine())
        first = jit.Library(code, ["look_up"])

        libc, word = ctypes.CDLL(None), ctypes.c_long
        libc.mmap.restype = word
        def reserve(size):
            return libc.mmap(None, word(size), 0, mmap.MAP_PRIVATE | mmap.MAP_ANON, -1, word(0))
        # Linux fills the highest gap first. Leave it only single pages, 5 GiB from each other.
        start = reserve(20 << 30)
        for _ in range(100_000):
            if reserve(mmap.PAGESIZE) < start:
                break
        for n in 1, 2, 3:
            assert libc.munmap(word(start + n * (5 << 30)), word(mmap.PAGESIZE)) == 0

        library = jit.Library(code, ["look_up"])
        print(ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)(library.address("look_up"))(1))
    """)
    assert answer == "7\n"


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it reads glibc's statistics")
def test_dropped_kernels_give_their_memory_back_and_kept_ones_still_run():
    growth = run_script("""
        import ctypes, gc
        mallinfo = ctypes.CDLL(None).mallinfo
        class Info(ctypes.Structure):
            _fields_ = [("n", ctypes.c_int * 10)]
        mallinfo.restype = Info
        B = te.compute((2,), lambda i: i)
        kept = targets.build(schedules.create_schedule(B), [B])

        def allocated_after(builds):
            for _ in range(builds):
                targets.build(schedules.create_schedule(B), [B])
            gc.collect()
            return mallinfo().n[7]

        before = allocated_after(64)
        print((allocated_after(128) - before) // 128)
        assert kept().tolist() == [0, 1]
    """)
    assert int(growth) < 3000
