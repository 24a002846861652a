import importlib.util
import os
import re
import shutil

import pytest

from targets import TargetError
from targets.target import parse_target
from tuner.search.budget import Budget

# Packages that a new Python may have no wheel of yet. A test that imports a missing one skips.
OPTIONAL = "cuda distributed ipykernel IPython nbclient nbformat onnxruntime psutil torch".split()  # noqa: SIM905
MISSING = {name for name in OPTIONAL if not importlib.util.find_spec(name)}


def pytest_configure(config):
    """What is an error here is one in the interpreters that tests start, workers included."""
    os.environ["PYTHONWARNINGS"] = ",".join(config.getini("filterwarnings"))
    os.environ["TUNE_CACHE"] = "off"  # but within a test
    os.environ.pop("TUNE_CACHE_SIZE", None)


def pytest_addoption(parser):
    parser.addoption(
        "--forbid-skips",
        action="store_true",
        help="fail a test that skips, unless its reason starts with 'needs hardware'",
    )
    parser.addoption(
        "--sweep", type=int, default=1, help="try this many times more random cases of operators"
    )
    parser.addoption("--gpu", default="cuda", help="the target of the tests marked 'card'")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _failing_if_skipped(_skipped_if_missing((yield)), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _failing_if_skipped(_skipped_if_missing((yield)), collector.config)


def _skipped_if_missing(report):
    if report.failed:
        for name in MISSING.intersection(
            re.findall(r"No module named '(\w+)", str(report.longrepr))
        ):
            report.outcome, report.longrepr = "skipped", (report.fspath, 0, f"needs {name}")
    return report


def _failing_if_skipped(report, config):
    if report.skipped and config.getoption("--forbid-skips"):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if not reason.startswith("needs hardware"):
            report.outcome, report.longrepr = "failed", f"skipped: {reason}"
    return report


@pytest.fixture(autouse=True)
def db(tmp_path, monkeypatch):
    """The default database, which is never the user's own."""
    path = tmp_path / "tuning.db"
    monkeypatch.setenv("TUNE_DB", str(path))
    return path


@pytest.fixture(autouse=True)
def cache_folder(tmp_path_factory, monkeypatch):
    """An empty compile cache, which is never the user's own."""
    monkeypatch.setenv("TUNE_CACHE", str(path := tmp_path_factory.mktemp("cache")))
    yield path
    shutil.rmtree(path, ignore_errors=True)


@pytest.fixture
def trials_for_each_layer(monkeypatch):
    """Give it a count, and a model's layers get that many trials, however slow the machine is."""

    def set_count(trials):
        monkeypatch.setattr("tuner.network.tune.Budget", lambda *_: Budget.of(None, trials))

    return set_count


def _card_or_skip(config):
    try:
        parse_target(target := config.getoption("--gpu")).check_runs_here()
    except TargetError as error:
        pytest.skip(f"needs hardware: {error}")
    return target


@pytest.fixture(params=["emulated", pytest.param("card", marks=pytest.mark.card)])
def gpu(request):
    """A test of GPU code runs under emulation, and again on a card if there is one."""
    return "cuda -emulate" if request.param == "emulated" else _card_or_skip(request.config)


@pytest.fixture(params=[pytest.param("card", marks=pytest.mark.card)])
def card(request):
    """For what only a real one can show."""
    if parse_target(target := _card_or_skip(request.config)).is_emulated:
        pytest.skip("needs hardware: the emulator takes no arrays on a card")
    return target
