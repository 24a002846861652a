import pytest


def pytest_addoption(parser):
    parser.addoption(
        "--forbid-skips",
        action="store_true",
        help="fail a test that skips, unless its reason starts with 'needs hardware'",
    )
    parser.addoption(
        "--sweep", type=int, default=1, help="try this many times more random cases of operators"
    )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _failing_if_skipped((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _failing_if_skipped((yield), collector.config)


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
