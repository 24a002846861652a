"""`tune report` and `tune export`, on a database with a hostile name in it."""

import base64
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest

import te
import tuner
from tests.helpers import assert_same, whole_numbers
from tests.targets.export.programs import call
from tests.tuner.common import matmul, tune_command
from tuner.records.database import Database
from tuner.records.schema import Record, Trial
from tuner.search import charts
from tuner.search.plot import Scale

HOSTILE = '<script>alert("$\\x$")</script>{{ 7 * 7 }}'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def charts(self):
        """The words in each image."""
        images = (x["src"].partition("base64,")[2] for tag, x in self.tags if tag == "img")
        return [" ".join(ElementTree.fromstring(base64.b64decode(x)).itertext()) for x in images]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """With a database of three records, and an engine."""
    db = (folder := tmp_path_factory.mktemp("résultats du jour")) / "tuning.db"
    tuner.tune(matmul(names=["A", HOSTILE, "C"]), trials=4, db=db, name=HOSTILE)
    X = te.placeholder((6, 8), name="X")
    args = [X, te.ops.dense(X, whole_numbers(8, 4))]
    tuner.tune(args, trials=1, db=db, name="layer")
    args[1].name = HOSTILE
    tuner.compile_model(args, db=db).save(folder / "net.engine")
    with Database(db) as database:
        task = database.records()[0]
        failures = [Trial(f"{n}", "wrong", error=f"{HOSTILE}[{n}] is {n}.5") for n in range(3)]
        database.add(task, [*failures, Trial("late", "timeout", error="it did not finish")])
        elsewhere = Record.of(task.workload(), "far away", "cuda -arch=sm_90", HOSTILE, 132)
        database.add(elsewhere, database.trials(task)[:1])
    return folder


def test_the_page_shows_each_record_and_engine_and_names_stay_text(folder):
    result = tune_command(
        "report", "net.engine", "-o", "page é.html", "--db", "tuning.db", cwd=folder
    )
    assert result.returncode == 0, result.stderr
    page = Page(folder / "page é.html")
    assert not {"script", "link", "iframe"} & {tag for tag, _ in page.tags}
    links = [x[key] for _, x in page.tags for key in ("src", "href") if key in x]
    assert all(link.startswith(("data:", "#")) for link in links)
    assert page.text.count(HOSTILE) >= 5 and "1 layers take" in page.text
    assert re.search(r"3\s*wrong.*\[0\] is 0.5\s*1\s*timeout", page.text)
    assert page.text.count("s = schedules.create_schedule") == 3
    searched, untuned, elsewhere = page.charts()
    assert all(word in searched for word in ("Convergence", "failed", "predicted", "GB/s"))
    assert "predicted" not in untuned and "Roofline" in elsewhere and "GB/s" not in elsewhere


def test_a_chart_has_a_dot_for_each_trial_on_a_logarithmic_scale():
    trials = [
        Trial("", "ok", 1e-2),
        Trial("", "crash"),
        Trial("", "ok", 1e-3),
        Trial("", "ok", 1e-4),
    ]
    svg = base64.b64decode(re.search('base64,(.*)"', charts.of_search(trials))[1]).decode()
    (x1, y1), (x3, y3), (x4, y4) = np.array(re.findall(r"M(\S+) ([\d.]+)h0", svg), float)
    assert x3 - x1 == pytest.approx(2 * (x4 - x3), abs=0.3) and x1 < x3
    assert y3 - y1 == pytest.approx(y4 - y3, abs=0.3) and y1 < y3
    assert f'y="{y3}" dy="4" text-anchor="end">1 ms<' in svg


@pytest.mark.parametrize("low", [3e-9, 0.95, 7])
@pytest.mark.parametrize("span", [1.21, 3, 10.5, 101, 1e15])
def test_a_scale_has_a_few_ticks_within_it(low, span):
    scale = Scale("", low, low * span)
    assert 2 <= len(ticks := scale.ticks()) <= 6
    assert all(-1e-9 <= scale.share(x) <= 1 + 1e-9 for x in ticks)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("report -o tuning.db", "must be called FILE.html"),
        ("report nothing -o page.html", "has no record 'nothing'"),
        ("export layer -o k.so", "a record holds no weights"),
        ("export layer m=3 -o k.so", "'layer' is no workload"),
        ("export tuning.db -o k.so", "is not an engine"),
    ],
)
def test_a_mistake_gives_one_message(words, message, folder):
    result = tune_command(*words.split(), "--db", "tuning.db", cwd=folder)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1) and message in result.stderr


def exported(folder, *words):
    result = tune_command("export", *words, "-o", "op.so", "--db", "tuning.db", cwd=folder)
    assert result.returncode == 0, result.stderr
    return result.stdout, [folder / "op.so", folder / "op.h"]


def test_a_record_and_a_workload_are_exported_with_the_best_schedule(folder):
    a, b = whole_numbers(24, 32), whole_numbers(32, 40)
    for source in (['<script>alert("$\\x$")</script>{{'], ["matmul", "m=24", "n=40", "k=32"]):
        said, written = exported(folder, *source)
        assert "(tuned" in said
        assert_same(call(written, "op", a, b, np.zeros((24, 40), "float32"))[2], a @ b)


def test_an_engine_is_exported_with_its_weights(folder):
    x, (_, written) = whole_numbers(6, 8), exported(folder, "net.engine", "--name", "infer")
    assert_same(call(written, "infer", x, np.zeros((6, 4), "float32"))[1], x @ whole_numbers(8, 4))
