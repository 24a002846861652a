"""Kernels and engines as shared libraries, called from C."""

import ctypes
import platform
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import schedules
import targets
import te
import tuner
from tests.fuzz.aarch64 import GENERIC, missing_tools
from tests.helpers import assert_same, build, matmul, whole_numbers
from tests.targets.export.programs import Refused, call, on_aarch64, run
from tests.targets.test_foreign import around, library  # noqa: F401 (a fixture)

pytestmark = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
needs_aarch64 = pytest.mark.skipif(bool(missing_tools()), reason=missing_tools())

W = whole_numbers(40, 70)


def dense(rows=90):
    """It has a constant that is repacked, scratch, and a parallel loop."""
    X = te.placeholder((rows, 40), name="X")
    return [X, te.ops.relu(te.ops.dense(X, W))]


def network(batch):
    X = te.placeholder((batch, 16, 9, 8), name="X")
    Y = X
    for n in range(3):  # the last two share their code, and not their weights
        Y = te.ops.relu(te.ops.conv(Y, whole_numbers(16, 16, 3, 3) / (40 + n), padding=1))
    return [X, te.ops.max_pool(Y, 2, strides=2), te.ops.softmax(Y)]


def test_a_c_program_calls_a_kernel_that_needs_only_the_c_library(tmp_path):
    (folder := tmp_path / "mes données, v2").mkdir()
    written = tuner.build(dense(), "llvm -threads=3").export(folder / "libcouche é.so")
    x = whole_numbers(90, 40)
    _, y = call(written, "couche_e", x, np.zeros((90, 70), "float32"))
    assert_same(y, np.maximum(x @ W, 0))
    needed = run(["readelf", "--dynamic", written[0]]).stdout.decode().count("(NEEDED)")
    symbols = run(["nm", "--dynamic", written[0]]).stdout.decode()
    assert needed <= 2 and "pthread_create" in symbols and "tilewright" not in symbols
    assert {x.name for x in folder.iterdir()} == {*(x.name for x in written), "main", "main.c"}


@needs_aarch64
def test_a_kernel_for_aarch64_runs_under_qemu(tmp_path):
    written = tuner.build(dense(), f"{GENERIC} -threads=2").export(tmp_path / "layer.so")
    x = whole_numbers(90, 40)
    _, y = call(written, "layer", x, np.zeros((90, 70), "float32"), **on_aarch64())
    assert_same(y, np.maximum(x @ W, 0))


@pytest.mark.parametrize("target", ["llvm", pytest.param(GENERIC, marks=needs_aarch64)])
def test_a_library_finds_the_maths_functions_that_it_calls(target, tmp_path):
    X = te.placeholder((11,), name="X")
    functions = "sin cos tan sinh cosh asin acos atan asinh atanh exp2 expm1 log2 log10 log1p"

    def total(module, x):
        terms = [getattr(module, name)(x) for name in functions.split()]
        terms += [module.sin(x * 2.0**40), module.fmod(x * 2.0**40, 3), x**1.7]
        return sum(terms, module.atan2(module.acosh(x + 1), module.fmod(module.trunc(x * 9), 4)))

    Y = te.compute(X.shape, lambda i: total(te, X[i]), name="Y")
    written = build([X], Y, lanes=4, target=target).export(tmp_path / "maths.so")
    x = np.linspace(0.1, 0.9, 11, dtype="float32")
    _, y = call(written, "maths", x, np.zeros_like(x), **on_aarch64() if target == GENERIC else {})
    np.testing.assert_allclose(y, total(np, x.astype("float64")), rtol=2e-6)


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    """As it is after loading, when nothing is left of its model."""
    folder = tmp_path_factory.mktemp("engine")
    profiles = [{"n": (1, 1, 2)}, {"n": (3, 4, 8)}]
    tuner.compile_model(
        network(te.var("n")), db=folder / "empty.db", profiles=profiles, algorithms="direct"
    ).save(folder / "saved")
    return tuner.load_engine(folder / "saved")


@pytest.mark.parametrize("target", [None, pytest.param(GENERIC, marks=needs_aarch64)])
def test_an_engine_gives_what_it_gives_in_python(target, engine, tmp_path):
    written = engine.export(tmp_path / "net.so", "classify", target)
    for batch in (2, 5):
        want = engine.run([x := whole_numbers(batch, 16, 9, 8)])
        options = on_aarch64() if target else {}
        _, *got = call(written, "classify", x, *map(np.zeros_like, want), sizes=[batch], **options)
        for ours, theirs in zip(got, want, strict=True):
            np.testing.assert_allclose(ours, theirs, 1e-4, 1e-4) if target else assert_same(
                ours, theirs
            )


def test_an_engine_with_no_profile_chooses_its_kernels_and_joins_in_place(tmp_path):
    x, weights = te.placeholder((te.var("rows"), 96), name="x"), whole_numbers(96, 200)
    y = te.ops.concat([te.ops.matmul(x, weights), te.ops.matmul(x, -weights)], 0)
    engine = tuner.compile_model([x, y, te.ops.reduce_max(y, 1)])
    assert not any("concat" in layer.operators for layer in engine.layers)
    written = engine.export(tmp_path / "open.so", "both")
    for rows in (1, 7, 300):
        want = np.concatenate([(x := whole_numbers(rows, 96)) @ weights, x @ -weights])
        _, *got = call(written, "both", x, 0 * want, 0 * want[:, 0], sizes=[rows])
        assert np.array_equal(got[0], want) and np.array_equal(got[1], want.max(1))


def test_threads_call_two_libraries_at_once(tmp_path):
    for name in "ab":
        tuner.build(dense()).export(tmp_path / f"{name}.so")
    functions = [getattr(ctypes.CDLL(tmp_path / f"{name}.so"), name) for name in "ab"]

    def is_right(n):
        x, y = whole_numbers(90, 40) + n, np.zeros((90, 70), "float32")
        return not functions[n % 2](x.ctypes, y.ctypes) and np.array_equal(y, np.maximum(x @ W, 0))

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(is_right, range(200)))


def test_bad_arguments_give_a_status_that_can_be_put_in_words(tmp_path):
    n = te.var("n")
    A, I = te.placeholder((n,), name='A */ "??/'), te.placeholder((n,), "int32", name="int")
    written = build([A, I], te.compute((n - 2,), lambda i: A[I[i]], "B")).export(
        tmp_path / "take.so"
    )
    a, b = whole_numbers(4), np.zeros(2, "float32")
    arrays = a, np.array([3, 0, 9, 9], "int32"), b
    assert_same(call(written, "take", *arrays, sizes=[4])[2], a[[3, 0]])
    for size in (1, -1):
        with pytest.raises(Refused, match="-1: a size is negative, or outside"):
            call(written, "take", *arrays, sizes=[size])
    with pytest.raises(Refused, match="-2: an output overlaps"):
        call(written, "take", *arrays, sizes=[4], order=[0, 1, 0])
    with pytest.raises(Refused, match=r"1: .*'B'.*'A \*/ \"\?\?/'"):
        call(written, "take", a, arrays[1] + 1, b, sizes=[4])


@pytest.mark.parametrize("language", ["c", "c++"])
def test_a_header_compiles_whatever_its_tensors_are_called(language, tmp_path):
    names = ["I", "int64_t", "uint8_t", "complex", "noreturn", "st_mtime", "B0", "status", "k"]
    inputs = [te.placeholder((te.var("N"),), "uint8", name) for name in names]
    build(inputs, te.compute((), lambda: te.const(1), "M")).export(tmp_path / "k.so")
    headers = "complex.h", "stdnoreturn.h", "sys/stat.h", "termios.h"
    lines = [
        *(f"#include <{x}>" for x in headers),
        "#define N 8",
        "#define M 8",
        "#define status 1",
    ]
    source = "\n".join([*lines, '#include "k.h"']).encode()
    run(["cc", f"-x{language}", "-fsyntax-only", "-Werror", "-"], input=source, cwd=tmp_path)


def test_sizes_outside_every_profile_are_refused(engine, tmp_path):
    arrays = [np.zeros(1, "float32")] * 3
    with pytest.raises(Refused, match="-1: a size"):
        call(engine.export(tmp_path / "net.so"), "net", *arrays, sizes=[9])


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"), reason="needs qemu-user"
)
@pytest.mark.parametrize(("new", "old"), [("haswell", "Nehalem"), ("ivybridge", "SandyBridge")])
def test_a_cpu_without_the_instructions_gets_a_status_and_no_signal(new, old, tmp_path):
    written = tuner.build(list(matmul(8, 8, 8)), f"llvm -mcpu={new}").export(tmp_path / "wide.so")
    emulator = [shutil.which("qemu-x86_64"), "-cpu", old]
    with pytest.raises(Refused, match="-4: this CPU lacks"):
        call(written, "wide", *[whole_numbers(8, 8)] * 3, emulator=emulator)


@needs_aarch64
@pytest.mark.parametrize(
    ("new", "old"), [("-mcpu=neoverse-n1", "cortex-a72"), ("-mattr=+i8mm", "neoverse-n1")]
)
def test_an_arm_cpu_without_the_instructions_gets_that_status_too(new, old, tmp_path):
    A, B, C = matmul(8, 8, 8)
    written = build([A, B], C, target=f"{GENERIC} {new}").export(tmp_path / "dots.so")
    (cc, emulator), a = on_aarch64().values(), whole_numbers(8, 8)
    assert_same(call(written, "dots", a, a, 0 * a, cc=cc, emulator=emulator)[2], a @ a)
    with pytest.raises(Refused, match="-4: this CPU lacks"):
        call(written, "dots", a, a, 0 * a, cc=cc, emulator=[*emulator, "-cpu", old])


def test_a_c_extern_is_linked_and_a_python_one_refused(library, tmp_path):  # noqa: F811
    x, y = around(library.reverse, n := te.var("n"))
    twice = te.extern((n,), [y], library.reverse)
    written, a = build([x], twice).export(tmp_path / "both.so"), whole_numbers(6)
    assert_same(call(written, "both", a, 0 * a, sizes=[6])[1], 2 * a + 1)
    with pytest.raises(targets.TargetError, match="would call itself, as reverse"):
        build([x], twice).export(tmp_path / "reverse.so")
    (tmp_path / "link.so").symlink_to(library._name)
    with pytest.raises(targets.TargetError, match="would overwrite a library that it calls"):
        build([x], twice).export(tmp_path / "link.so", "both")
    x, y = around(lambda ins, outs: ins[0])
    with pytest.raises(targets.TargetError, match="cannot export 'called': it calls Python"):
        build([x], y).export(tmp_path / "python.so")
    assert not list(tmp_path.glob("python*"))


@pytest.mark.parametrize(
    ("path", "name", "message"),
    [
        ("k.cu", None, "exported as a library, FILE.so"),
        ("exp.so", None, "the name 'exp' is taken"),
        ("k.so", "while", "the name 'while' is taken"),
        ("I.so", None, "the name 'I' is taken"),
        ("k.so", "int64_t", "the name 'int64_t' is taken"),
        ("k.so", "f(); //", "cannot be the name of a C function"),
        ("3x3.so", None, "'3x3' cannot be the name of a C function; give another"),
        ("nowhere/k.so", None, "cannot write .*k.so: No such file"),
        ("mine.so", None, "mine.h is not from an export, and would be overwritten"),
    ],
)
def test_a_bad_path_or_name_is_refused_and_nothing_is_written(path, name, message, tmp_path):
    (tmp_path / "mine.h").write_text("int mine(void);")
    A, B, C = matmul(2, 2, 2)
    with pytest.raises(targets.TargetError, match=message):
        build([A, B], C).export(tmp_path / path, name)
    assert [x.read_text() for x in tmp_path.iterdir()] == ["int mine(void);"]


def test_a_missing_compiler_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "no-such-cc -O2")
    A, B, C = matmul(2, 2, 2)
    with pytest.raises(targets.TargetError, match="needs the C compiler no-such-cc"):
        build([A, B], C).export(tmp_path / "k.so")


MODES = r"""
#include <fenv.h>
#include "third.h"
enum { N = 1 << 18 };
static float x[N], y[N];
int main(void) {
  const int modes[] = {FE_DOWNWARD, FE_TONEAREST, FE_DOWNWARD, FE_UPWARD};
  for (int i = 0; i < N; i++) x[i] = 1;
  for (int n = 0; n < 40; n++) {
    fesetround(modes[n % 4]);
    third(x, y);
    for (int i = 0; i < N; i++) if (y[i] != (n % 2 ? 0x1.555556p-2f : 0x1.555554p-2f)) return 1;
  }
}
"""


@needs_aarch64
def test_workers_round_as_their_caller_does_on_aarch64(tmp_path):
    X = te.placeholder((1 << 18,))
    s = schedules.create_schedule(Y := te.compute(X.shape, lambda i: X[i] / 3))
    s[Y].parallel(Y.op.axis[0])
    targets.build(s, [X, Y], f"{GENERIC} -threads=2").export(tmp_path / "third.so")
    (tmp_path / "main.c").write_text(MODES)
    cc, emulator = on_aarch64().values()
    run([cc, "main.c", tmp_path / "third.so", "-lm", "-Wl,-rpath,$ORIGIN"], cwd=tmp_path)
    run([*emulator, tmp_path / "a.out"])


FORKS = r"""
#include <pthread.h>
#include <semaphore.h>
#include <sys/wait.h>
#include <unistd.h>
#include "layer.h"
static float x[90 * 40], y[90 * 70];
static sem_t inside;
static _Thread_local int is_held_up;
/* The library calls this while it packs its constants. */
int madvise(void *memory, size_t bytes, int advice) {
  if (is_held_up) sem_post(&inside), pause();
  return 0;
}
static void *first(void *_) { is_held_up = 1, layer(x, y); return 0; }
int main(void) {
  pthread_t thread;
  int status;
  sem_init(&inside, 0, 0), pthread_create(&thread, 0, first, 0), sem_wait(&inside);
  if (!fork()) return alarm(20), layer(x, y);
  return wait(&status), status != 0;
}
"""


def test_the_child_of_a_fork_calls_a_library_that_another_thread_was_starting(tmp_path):
    written = tuner.build(dense()).export(tmp_path / "layer.so")
    (tmp_path / "main.c").write_text(FORKS)
    run(["cc", "main.c", written[0], "-pthread", "-Wl,-rpath,$ORIGIN"], cwd=tmp_path)
    run([tmp_path / "a.out"])
