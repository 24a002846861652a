"""The documentation's examples run as written, and it names the whole public interface."""

import doctest
import inspect
import os
import re
from pathlib import Path

import numpy as np
import pytest

import schedules
import targets
import te
import tuner
from schedules.lower import cpu, gpu

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
MODULES = [te, te.ops, schedules, targets, tuner, tuner.onnx_backend, tuner.torch_backend]
EXAMPLE = re.compile(
    r"^```python\n(?P<code>.*?)^```$(?:\n\nIt prints:\n\n```text\n(?P<output>.*?)^```$)?",
    re.MULTILINE | re.DOTALL,
)


def read(page):
    return page.read_text(encoding="utf-8")


def unmentioned(patterns):
    text = "\n".join(map(read, PAGES))
    return [name for name, pattern in patterns.items() if not re.search(pattern, text)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_print_what_is_shown(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    text, namespace = read(page), {"__name__": "__main__"}

    def with_its_output(example):
        # Blank lines in front make a traceback point into the page.
        padding = "\n" * text.count("\n", 0, example.start("code"))
        exec(compile(padding + example["code"], str(page), "exec"), namespace)
        printed = capsys.readouterr().out
        if example["output"] is None:
            return example[0]
        return f"{text[example.start() : example.start('output')]}{printed}```"

    generated = EXAMPLE.sub(with_its_output, text)
    if os.environ.get("UPDATE_GOLDEN"):
        page.write_text(generated, encoding="utf-8")
    assert generated == read(page)


def public_objects(module):
    """Its functions and classes, and the methods and properties that those classes define."""
    for name in module.__all__:
        if callable(value := getattr(module, name)):
            yield name, value
        for member, own in vars(value).items() if inspect.isclass(value) else ():
            is_code = inspect.isroutine(own) or isinstance(own, property)
            if is_code and not member.startswith("_"):
                yield f"{name}.{member}", getattr(value, member)


@pytest.mark.parametrize("module", MODULES, ids=lambda x: x.__name__)
def test_every_public_name_has_a_docstring(module):
    assert not [name for name, value in public_objects(module) if not inspect.getdoc(value)]


@pytest.mark.parametrize("module", MODULES, ids=lambda x: x.__name__)
def test_the_examples_in_docstrings_print_what_is_shown(module, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    for name, value in public_objects(module):
        scope = {"np": np, "schedules": schedules, "targets": targets, "te": te, "tuner": tuner}
        runner.run(doctest.DocTestParser().get_doctest(value.__doc__ or "", scope, name, None, 0))
    assert runner.tries and not runner.failures


@pytest.mark.parametrize("package", [te, schedules, targets, tuner], ids=lambda x: x.__name__)
def test_every_public_name_is_documented(package):
    assert not unmentioned({x: rf"\b{package.__name__}\.{x}\b" for x in package.__all__})


def test_every_operator_is_documented():
    text = read(ROOT / "docs/operators.md")
    assert not [name for name in te.ops.__all__ if not re.search(rf"`{name}[`(]", text)]


@pytest.mark.parametrize(
    "kind", [schedules.Schedule, schedules.Stage, te.Operator], ids=lambda x: x.__name__
)
def test_every_primitive_and_member_is_documented(kind):
    names = [name for name in vars(kind) if not name.startswith("_")]
    assert not unmentioned({name: rf"[`.]{name}[`(]" for name in names})


@pytest.mark.parametrize(
    ("heading", "pipeline"), [("### Passes", cpu.pipeline(32)), ("## GPUs", gpu.pipeline())]
)
def test_the_passes_are_documented_in_their_order(heading, pipeline):
    section = read(ROOT / "docs/architecture.md").partition(heading)[2].partition("\n## ")[0]
    assert re.findall(r"^\| `(\w+)`", section, re.M) == [x.__name__ for x in pipeline.passes]


@pytest.mark.parametrize("page", ["architecture.md", "extending.md", "testing.md"])
def test_the_files_that_a_page_names_exist(page):
    folders = "te schedules targets tuner tests scripts benchmarks".split()  # noqa: SIM905
    paths = [path.as_posix() for folder in folders for path in (ROOT / folder).rglob("*")]
    named = re.findall(r"`([\w/]+\.(?:py|ll|c|h)|\w+/[\w/]*)`", read(ROOT / "docs" / page))
    assert not [x for x in named if not any(y.endswith(f"/{x.rstrip('/')}") for y in paths)]
