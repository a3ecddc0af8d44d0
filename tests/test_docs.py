import argparse
import re
import shlex

import pytest
import yaml
from nemo.core.classes.common import safe_instantiate

import nemo_ext
from nemo_ext import cli
from nemo_ext.cli.main import add_commands, with_default_subcommand
from nemo_ext.switch.choices import FEATURES
from tests.support.processes import ROOT, python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


def pages_with(language):
    return pytest.mark.parametrize(
        "page", [page for page in PAGES if blocks(page, language)], ids=lambda page: page.name
    )


@pages_with("python")
def test_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(blocks(page, "python")), page.name, "exec"), {"__name__": "example"})


@pages_with("yaml")
def test_yaml_examples_build(page):
    for block in blocks(page, "yaml"):
        assert "nemo.collections.ext." not in repr(safe_instantiate(yaml.safe_load(block), _convert_="all"))


@pages_with("console")
def test_command_lines_parse_and_name_files_that_exist(page):
    add_commands(parser := argparse.ArgumentParser(), cli)
    for line in re.findall(r"^\$ (.*)", "".join(blocks(page, "console")).replace("\\\n", ""), re.M):
        words = shlex.split(line, comments=True)
        if words[0] == "nemo-ext":
            args, extra = parser.parse_known_args(with_default_subcommand(words[1:]))
            assert all(hasattr(args, "overrides") and "=" in word and word[0] != "-" for word in extra), line
        for word in words:
            assert not word.startswith(("scripts/", "examples/", "conf/", ".ci/")) or (ROOT / word).exists(), line


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        linked = page.parent / name if name else page
        assert linked.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], (
                f"{name}#{anchor}"
            )


def test_the_readme_lists_every_page_and_the_switchs_page_every_name_and_feature():
    readme, switch = ((ROOT / name).read_text(encoding="utf-8") for name in ("README.md", "docs/switch.md"))
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
    assert [name for name in (*nemo_ext.__all__, *FEATURES) if f"`{name}`" not in switch] == []


def test_pages_that_the_code_names_exist():
    sources = [path for folder in ("nemo_ext", "scripts", "examples") for path in (ROOT / folder).rglob("*.py")]
    named = {name for path in sources for name in re.findall(r"docs/[\w-]+\.md", path.read_text(encoding="utf-8"))}
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_the_figures_on_the_page_are_the_saved_ones():
    python("scripts/figures.py", "--check")
    page = (ROOT / "docs" / "benchmarks.md").read_text(encoding="utf-8")
    assert [path.name for path in (ROOT / "docs" / "figures").iterdir() if f"figures/{path.name} " not in page] == []
