"""The summaries of scripts/figures.py that compute something. tests/test_docs.py checks that the page is current."""

import json
import runpy

import pytest

from tests.support.processes import ROOT


@pytest.fixture(scope="module")
def script():
    return runpy.run_path(str(ROOT / "scripts/figures.py"))


def test_the_parity_summary_takes_each_figures_worst_over_the_settings(script):
    names = ("audio", "cells_over_bound", "cells", "worst_share_of_bound", "rms_share")
    rows = [("upsampled", 1, 100, 1.5, 0.5), ("upsampled", 4, 1000, 2.5, None), ("upsampled", 0, 10, 0.1, 0.9)]
    results = {"agreements": [dict(zip(names, row, strict=True)) for row in rows]}
    (table,) = script["parity"](script["Saved"]("", "Speech.", results))
    cells = [cell.strip() for cell in table.splitlines()[-1].split("|")[1:-1]]
    assert cells == ["Speech, upsampled", "1.000%", "2.50", "0.90"]


def test_the_commonest_hardware_is_named_once_and_the_rest_by_how_they_differ(script, tmp_path, monkeypatch):
    (tmp_path / "figures").mkdir()
    for name, hardware in {"a": "Xeon; torch 2", "b": "EPYC; torch 2", "c": "EPYC; torch 2"}.items():
        (tmp_path / f"figures/{name}.json").write_text(json.dumps({"hardware": hardware, "tables": "", "results": {}}))
    monkeypatch.setitem(script["hardware"].__globals__, "DOCS", tmp_path)
    assert script["hardware"]() == ["Hardware: EPYC; torch 2. For `a`: Xeon."]
