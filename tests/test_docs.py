"""Runs the Python blocks of each page in order, with short budgets and a stand-in for the downloaded sets."""

import re
from pathlib import Path

import numpy as np
import pytest

import pixelrs
from pixelrs._training import Run
from pixelrs.data import read

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if BLOCK.search(page.read_text("utf-8"))
]


@pytest.fixture(autouse=True)
def _quick_and_offline(tmp_path, monkeypatch):
    checked = Run.checked

    def two_steps(options):
        checked(options)  # the page's own options must be valid too
        return checked(options | {"epochs": None, "steps": 2, "minutes": None, "batch_size": 4})

    def stand_in(name, progress):
        shape = (40, 32, 32, 3) if name == "cifar10" else (40, 28, 28, 1)
        return pixelrs.Data(np.random.default_rng(0).integers(0, 256, shape, np.uint8), np.arange(40) % 10)

    monkeypatch.setattr(Run, "checked", two_steps)
    monkeypatch.setattr(read, "fetch", stand_in)
    monkeypatch.setattr("pixelrs.data.shapes._COUNTS", {"train": 48, "test": 48, "val": 48})
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_of_a_page_run(page):
    text, namespace = page.read_text("utf-8"), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        lines_before = "\n" * text.count("\n", 0, block.start(1))  # so that a traceback gives the page's line
        exec(compile(lines_before + block[1], str(page), "exec"), namespace)
