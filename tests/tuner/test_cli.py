"""The `tune` command, and the files that it reads and writes."""

import json
import os
import pty
import re
import shutil
import sqlite3
import subprocess

import pytest

import te
import tuner
from targets.target import parse_target
from tests.tuner.common import TUNE, assert_multiplies, matmul, recorded, tune_command, tune_here
from tests.tuner.network.common import model_of, normal
from tuner.cli import values
from tuner.cli.builtin import BUILT_IN
from tuner.cli.loading import load_workload
from tuner.records.schema import ranked
from tuner.workload import Workload

SIZES = ["m=24", "n=40", "k=32"]


@pytest.fixture
def tune():
    return tune_here


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    path = tmp_path_factory.mktemp("tuned") / "my récords.db"
    return path, tune_command("run", "matmul", *SIZES, "--trials", 5, "--db", path)


@pytest.fixture
def tuned(first_run, db):
    shutil.copy(first_run[0], db)
    return first_run[1].stdout.split("record")[1].split()[0]


def test_run_reports_progress_and_a_summary(first_run):
    path, result = first_run
    assert result.returncode == 0
    assert all(word in result.stderr for word in ("best", "GFLOP/s", "trials", "s left"))
    assert all(
        x in result.stdout for x in ("× as fast", "measured float32 peak", "5 in", str(path))
    )


def test_progress_redraws_one_line_on_a_terminal():
    ours, theirs = pty.openpty()
    command = [TUNE, "run", "softmax", "m=8", "n=16", "--trials", "3"]
    subprocess.run(
        command, stdout=subprocess.PIPE, stderr=theirs, env=os.environ | {"TERM": "xterm"}
    )
    screen = os.read(ours, 1 << 16).decode()
    os.close(ours), os.close(theirs)
    assert "\r\x1b[2K" in screen and "3 trials" in screen


def test_run_gives_json_for_a_users_function_and_passes_its_settings(tune, tmp_path, db):
    (tmp_path / "neighbour.py").write_text("FACTOR = 3")
    (tmp_path / "my ops.py").write_text(
        "import te, neighbour\nprint('noise')\ndef scale(n, dtype='float32', wide=True):\n"
        "    n *= 1 + wide\n"
        "    A = te.placeholder((n,), dtype)\n"
        "    return te.compute((n,), lambda i: A[i] * neighbour.FACTOR)\n"
    )
    status, out, _ = tune(
        "run",
        f"{tmp_path}/my ops.py:scale",
        "n=50",
        "dtype=int32",
        "wide=false",
        "--trials",
        2,
        "--json",
    )
    summary = json.loads(out)
    assert status == 0 and summary["signature"] == "int32[50] -> int32[50]"
    assert summary["trials"] == 2 and summary["seconds"] == ranked(recorded(db))[0].time


@pytest.mark.parametrize("name", BUILT_IN)
def test_each_built_in_has_default_sizes_and_a_default_kernel(name, tune):
    status, out, err = tune("run", name, "--seconds", 0)
    assert status == 0 and "the default schedule" in out and "too short" in err


def test_every_operator_is_a_built_in(tune):
    functions = {x for x in te.ops.__all__ if x.islower()} - {"convert_depthwise_weights"}
    listed = tune("workloads")[1].splitlines()
    assert functions <= {line.split()[0] for line in listed}
    for name, *settings in map(str.split, listed):  # the defaults can be typed back in
        assert load_workload(name, settings)[-1].shape == load_workload(name, [])[-1].shape


def test_a_built_in_operator_takes_shapes_and_attributes(tune):
    words = ["max_pool", "x=1,2,5,6,7", "window=2,2,3", "strides=1", "padding=valid", "dtype=int8"]
    summary = json.loads(tune("run", *words, "--trials", 1, "--json")[1])
    assert summary["signature"] == "int8[1, 2, 5, 6, 7] -> int8[1, 2, 4, 5, 5]"


CONV = ["conv", "x=1,8,9,12", "weights=16,8,3,3"]


def test_run_reports_formats_and_tactics_and_show_rebuilds_the_winner(tune, tmp_path):
    options = [
        "--format",
        "x=HWC",
        "--format",
        "conv=CHW8",
        "--direct-io",
        "--algorithms",
        "winograd",
    ]
    status, out, _ = tune("run", *CONV, *options, "--trials", 3)
    assert status == 0 and "x in HWC, conv in CHW8" in out and "winograd F(" in out
    assert "winograd" in tune("list")[1]
    lines, copy = tmp_path / "out.jsonl", tmp_path / "copy.db"
    assert tune("db", "export", lines)[0] == tune("db", "import", lines, "--db", copy)[0] == 0
    source, scope = tune("show", "conv")[1], {}
    assert source == tune("show", "conv", "--db", copy)[1] and "# conv(padding='same')" in source
    exec(source, scope)
    assert [x.shape for x in scope["kernel"].parameters] == [(1, 9, 12, 8), (1, 2, 9, 12, 8)]


def test_formats_gives_each_formats_time_and_what_a_reformat_would_cost(tune):
    words = [*CONV, "--formats", "HWC,CHW8", "--trials", 1, "--algorithms", "direct"]
    own, blocked = json.loads(tune("formats", *words, "--json")[1])
    assert (own["format"], own["total_seconds"]) == ("HWC", own["seconds"])
    parts = [blocked[f"{x}seconds"] for x in ("", "reformat_in_", "reformat_out_")]
    assert min(parts) > 0 and blocked["total_seconds"] == pytest.approx(sum(parts))
    header, row = tune("formats", *CONV, "--formats", "HWC", "--trials", 1)[1].splitlines()
    assert "BACK TO HWC" in header and row.startswith("HWC")


def test_run_takes_profiles(tune, tmp_path):
    file = tmp_path / "rows.py"
    file.write_text(
        "import te\ndef op():\n    return te.ops.relu(te.placeholder((te.var('n'), 8)))\n"
    )
    profiles = ["--profile", "n=1,2,4", "--profile", "n=5,64,99"]
    first, second = json.loads(tune("run", f"{file}:op", *profiles, "--trials", 2, "--json")[1])
    assert (first["profile"], second["profile"]) == ({"n": [1, 2, 4]}, {"n": [5, 64, 99]})


def test_list_shows_each_record(tuned, tune):
    header, row = tune("list")[1].splitlines()
    assert header.startswith("ID") and row.startswith(tuned) and "matmul m=24" in row
    assert [x["trials"] for x in json.loads(tune("list", "--json")[1])] == [5]


def test_show_prints_python_that_runs_and_the_loops_and_the_assembly(tuned, tune, db):
    scope = {}
    exec(tune("show", tuned[:5])[1], scope)
    assert_multiplies(scope["kernel"])
    assert scope["kernel"].trace == ranked(recorded(db))[0].trace
    assert tune("show", "matmul", "--loops")[1].startswith("def kernel(A: float32[24, 32]")
    assert tune("show", tuned, "--asm")[1].strip() == scope["kernel"].source("asm").strip()


def test_export_and_import_lose_nothing(tuned, tune, db, tmp_path):
    lines, copy = tmp_path / "all.jsonl", tmp_path / "new folder" / "copy.db"
    assert tune("db", "export", lines)[0] == 0 and len(lines.read_text().splitlines()) == 5
    assert "added 5" in tune("db", "import", lines, "--db", copy)[1]
    assert "added 0" in tune("db", "import", lines, "--db", copy)[1]
    assert recorded(copy) == recorded(db)
    assert tune("list", "--db", copy)[1] == tune("list")[1]


def test_import_takes_windows_line_ends_a_byte_order_mark_and_blank_lines(
    tuned, tune, db, tmp_path
):
    lines = tmp_path / "all.jsonl"
    tune("db", "export", lines)
    lines.write_bytes(b"\xef\xbb\xbf" + lines.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert tune("db", "import", lines, "--db", tmp_path / "copy.db")[0] == 0
    assert recorded(tmp_path / "copy.db") == recorded(db)


def changed(**fields):
    return lambda line: json.dumps(json.loads(line) | fields)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda line: line[: len(line) // 2], "not a whole JSON record"),
        (lambda line: "[1, 2]", "not a JSON object"),
        (lambda line: "\udcff" + line, "not UTF-8"),
        (lambda line: line.replace('"status"', '"state"'), "'status' is missing"),
        (changed(format=99), "format 99"),
        (changed(seconds=-1), "-1 is not a valid seconds"),
        (changed(name="x\nimport os"), "not a valid name"),
        (changed(trace={"format": 1, "steps": [{"do": "__class__", "args": []}]}), "no primitive"),
        (changed(workload={"computation": {"format": 1}}), "malformed"),
    ],
)
def test_import_keeps_the_good_lines_and_names_the_bad_one(damage, message, tuned, tune, tmp_path):
    path = tmp_path / "all.jsonl"
    tune("db", "export", path)
    lines = path.read_text().splitlines()
    lines[2] = damage(lines[2])
    path.write_text("\n".join(lines), errors="surrogateescape")
    status, _, err = tune("db", "import", path, "--db", tmp_path / "copy.db")
    assert status == 2 and "line 3: " in err and message in err
    assert len(recorded(tmp_path / "copy.db")) == 4


def test_merge_adds_another_databases_records_and_remove_takes_one_away(tuned, tune, db, tmp_path):
    other = tmp_path / "other.db"
    tuner.tune(matmul(m=3), trials=2, db=other)
    assert "added 2" in tune("db", "merge", other)[1]
    assert "added 0" in tune("db", "merge", other)[1]
    assert "5 trials" in tune("db", "remove", tuned)[1]
    assert recorded(db) == recorded(other)


def sqlite_file(path, statement):
    connection = sqlite3.connect(path)
    connection.execute(statement)
    connection.commit()
    connection.close()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_text("my notes\n" * 100), "is not a tuning database"),
        (lambda path: path.write_text("x"), "is not a tuning database"),
        (lambda path: sqlite_file(path, "PRAGMA user_version = 99"), "schema version 99"),
        (lambda path: (path.unlink(), sqlite_file(path, "CREATE TABLE t (x)")), "not a tuning"),
    ],
)
def test_a_foreign_or_newer_file_is_refused_by_name_and_left_untouched(
    spoil, message, tuned, tune, db, tmp_path
):
    spoil(db)
    before = db.read_bytes()
    for words in (
        ["list"],
        ["run", "matmul", *SIZES],
        ["db", "merge", db, "--db", tmp_path / "x.db"],
    ):
        status, _, err = tune(*words)
        assert status == 2 and str(db) in err and message in err
    with pytest.raises(tuner.DatabaseError, match=message):
        tuner.build(matmul())
    assert db.read_bytes() == before and list(tmp_path.iterdir()) == [db]


def test_an_export_never_overwrites_a_database(tuned, tune, db):
    assert tune("db", "export", db)[0] == tune("db", "export", f"{db}-wal")[0] == 2
    assert len(recorded(db)) == 5


@pytest.mark.parametrize(
    ("source", "shown"),
    [
        (
            "import te\ndef op():\n    return 1 / 0\n",
            ["line 3", "return 1 / 0", "ZeroDivisionError"],
        ),
        ("import te\ndef op(:\n", ["line 2", "def op(:", "SyntaxError"]),
        ("import missing_module\n", ["line 1", "missing_module"]),
        (
            "import te\ndef op():\n    A = te.placeholder((4,), name='A')\n"
            "    return te.compute((4,), lambda i: A[i + 1])\n",
            ["line 4", "A[i + 1]", "reads 'A' out of bounds"],
        ),
        ("def op():\n    pass\n", ["must return its tensors"]),
        ("def other():\n    pass\n", ["has no function 'op'"]),
        ("def op(n):\n    pass\n", ["missing a required argument: 'n'"]),
    ],
)
def test_an_error_in_the_users_file_shows_their_line(source, shown, tune, tmp_path):
    (tmp_path / "mine.py").write_text(source)
    status, out, err = tune("run", f"{tmp_path}/mine.py:op")
    assert (status, out) == (2, "") and "Traceback" not in err
    assert all(text in err for text in ["mine.py", *shown])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run matmull", "unknown workload 'matmull'"),
        ("run absent.py:f", "no file absent.py"),
        ("run matmul q=3", "it takes m, n, k"),
        ("run matmul m=big", "m of matmul must be a positive whole number"),
        ("run matmul 512", "expected NAME=VALUE"),
        ("run matmul m=1 m=2", "m is given twice"),
        ("run matmul dtype=complex64", "not supported"),
        ("run matmul --seconds -3", "seconds must be"),
        ("run matmul --seconds 3days", "expected a time such as 30, 30s"),
        ("run matmul --workspace-limit 1.2.3GB", "expected bytes, such as"),
        ("run matmul --workspace-limit -1GB", "workspace_limit must be a whole number"),
        ("run matmul --profile n", "expected --profile"),
        ("run matmul m=2x2", "must be a positive whole number, not '2x2'"),
        ("run matmul --trials many", "--trials"),
        ("run matmul --target tpu", "unknown target 'tpu'"),
        ("run matmul --db /", "cannot use the database /"),
        ("show 123", "has no record '123'"),
        ("db remove 123", "has no record '123'"),
        ("run conv_2d", "such as conv2d"),
        ("run conv x=1,3,8,8", "conv: the channel count of input 'x' is 3, expected 64"),
        ("run conv --format NHWC", "unknown format 'NHWC'"),
        ("run conv --format y=HWC", "--format names 'y'"),
        ("run conv --algorithms fft", "conv has the algorithms ['direct', 'winograd']"),
        ("run conv --profile n=1,2,3", "the profile names 'n'"),
        ("formats matmul", "needs at least 3 dimensions"),
        ("formats conv2d layout=NHWC", "leave layout= out"),
        ("db import absent.jsonl", "no file absent.jsonl"),
        ("db merge absent.db", "no file absent.db"),
    ],
)
def test_a_mistake_gives_a_short_message_and_status_2(words, message, tune, db):
    status, out, err = tune(*words.split())
    assert (status, out) == (2, "") and message in err and len(err.splitlines()) <= 4
    assert not db.exists()


@pytest.mark.parametrize(
    ("words", "signature"),
    [
        ("relu x=1x8x8x8 dtype=fp16", "float16[1, 8, 8, 8] -> float16[1, 8, 8, 8]"),
        ("cast x=2X3 dtype=BF16 result-dtype=f64", "bfloat16[2, 3] -> float64[2, 3]"),
        ("max_pool x=1×2×6×6 window=2x3 strides=1 padding=0", "-> float32[1, 2, 5, 4]"),
        ("depthwise_conv2d height=4 width=4 channels=2 dtype=bf16", "-> bfloat16[1, 4, 4, 2]"),
        ("relu x=0x10", "float32[16]"),
        ("mine.py:op batch-size=2 rest=3x4 more=5x6 name=3x3 dtype=fp16", "float16[2, 3, 4, 5, 6]"),
    ],
)
def test_settings_are_taken_as_people_spell_them(words, signature, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(
        "import te\ndef op(batch_size, name, dtype, more: tuple[int, int], rest=(1,)):\n"
        "    assert name == '3x3'\n"
        "    return te.ops.relu(te.placeholder((batch_size, *rest, *more), dtype))\n"
    )
    workload, *settings = words.split()
    assert signature in Workload.of(load_workload(workload, settings)).signature


def test_times_and_sizes_take_units():
    times = {"30": 30, "30s": 30, "500ms": 0.5, "1.5m": 90, "2 min": 120, "1H": 3600, "1e-3": 0.001}
    assert {text: values.seconds(text) for text in times} == times
    sizes = {"0": 0, "1_000": 1000, "1GB": 10**9, "1.5 MiB": 3 << 19, "64k": 65536, "1e6": 10**6}
    assert {text: values.byte_count(text) for text in sizes} == sizes


def test_options_are_taken_as_people_spell_them(tune):
    words = (
        "relu x=1x8x2x2 --target CPU --seconds 1min --trials 1 --workspace-limit 1GB --format hwc"
    )
    assert tune("run", *words.split())[0] == 0
    [row] = json.loads(tune("list", "--json")[1])
    assert row["request"]["workspace_limit"] == [10**9] and row["formats"] == ["HWC", "HWC"]
    assert parse_target("cpu -threads=3") == parse_target("llvm -threads=3")


@pytest.mark.parametrize(
    "profile",
    [
        "x.0=1,2,4 batch-size=3,5,7 past + 1=1,1,9",
        "past + 1=1, 1, 9  batch-size=(3,5,7) x.0=[1,2,4]",
        "x=1x3x1,2x5x1,4x7x9",
    ],
)
def test_a_profile_names_whatever_a_model_calls_its_sizes(profile, tune, tmp_path):
    model = model_of("(float[?, a, b] x) => (float[?, ?, ?] y) { y = Relu(x) }")
    _, second, third = model.graph.input[0].type.tensor_type.shape.dim
    second.dim_param, third.dim_param = "batch-size", "past + 1"
    (path := tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    words = "--seconds", "0s", "--target", "cpu", "-o", tmp_path / "engine"
    assert tune("run", path, "--profile", profile, *words)[0] == 0
    engine = tuner.load_engine(tmp_path / "engine", "llvm")
    assert engine.run([normal(4, 7, 9)])[0].shape == (4, 7, 9)
    with pytest.raises(te.ArgumentError, match="built for"):
        engine.run([normal(4, 8, 9)])


def test_state_is_named_on_the_command_line(tune, tmp_path):
    text = """(float[n] x, float[seen] past_x) => (float[?] y, float[?] present_x) {
        present_x = Concat<axis=0>(past_x, x) y = Neg(present_x) }"""
    (path := tmp_path / "m.onnx").write_bytes(model_of(text).SerializeToString())
    tune("run", path, "--seconds", 0, "--state", "past_*=present_*", "-o", tmp_path / "m.engine")
    context = tuner.load_engine(tmp_path / "m.engine").context()
    assert [context.run([[n]])[0].tolist() for n in (1, 2)] == [[-1], [-1, -2]]


def test_the_summary_of_a_model_fits_a_terminal_and_counts_every_layer(tune, tmp_path):
    kinds = "Exp Sin Cos Tanh Relu Neg Abs Floor Erf Sigmoid Sin Sin".split()  # noqa: SIM905
    names = [f"{'long_' * 20}{n}" for n in range(len(kinds))]
    outputs = ", ".join(f"float[4] {name}" for name in names)
    nodes = " ".join(f"{name} = {kind}(x)" for name, kind in zip(names, kinds, strict=True))
    model = model_of(f"(float[4] x) => ({outputs}) {{ {nodes} }}")
    (path := tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    status, printed, *_ = tune("run", path, "--seconds", "0s")
    lines = printed.splitlines()
    assert status == 0 and len(lines) <= 24 and max(map(len, lines)) <= 80
    *rows, total = (re.split(r"  +", x) for x in printed.split("\n\n")[1].splitlines()[1:])
    assert rows[-1][0].endswith(" more") and total[:2] == ["all", "12"]
    assert sum(int(row[1]) for row in rows) == 12
    assert "and 10 more outputs" in printed


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run wide.py:op", "wide.py has null bytes, as UTF-16 text does"),
        ("run uses.py:op", "uses.py, line 1: what this imports has null bytes, as UTF-16"),
        ("db import wide.py", "it has null bytes, as UTF-16 does"),
        ("export ops.py -o k.so", "name a function of the file, as in ops.py:double"),
        ("run ./ops.py", "as in ops.py:double"),
        ("formats ops.py:", "as in ops.py:double"),
        ("export absent.py -o k.so", "there is no file absent.py"),
        ("export absent.engine -o k.so", "and there is no such file"),
        ("formats model.onnx", "model.onnx is a model"),
        ("run model", "For an ONNX model, write ./model"),
        ("explain model", "model is not an engine, or is truncated or damaged; `tune run"),
    ],
)
def test_a_file_of_the_wrong_kind_is_called_what_it_is(words, message, tune, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ops.py").write_text(source := "def double(): ...\ndef _helper(): ...\n")
    (tmp_path / "wide.py").write_text(source, encoding="utf-16")
    (tmp_path / "uses.py").write_text("import wide")
    (tmp_path / "model").write_bytes(b"\x08\x0a")
    status, _, err = tune(*words.split())
    assert status == 2 and message in err


@pytest.mark.parametrize("command", ["explain", "report", "export"])
def test_the_help_says_that_an_engine_is_code(command, tune):
    assert "Python that is pickled in it" in " ".join(tune(command, "--help")[1].split())
