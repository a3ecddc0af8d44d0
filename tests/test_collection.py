import ast
import importlib
import inspect

import lightning.pytorch as pl
import pytest
from nemo.core.classes.common import UnsafeTargetError, safe_instantiate

import nemo_ext
from nemo_ext.collection import CLASSES
from nemo_ext.replacements import PREFIX
from tests.support.processes import python


@pytest.mark.parametrize("name", CLASSES)
def test_each_class_is_the_same_in_yaml_and_in_python(name):
    partial = safe_instantiate({"_target_": PREFIX + name, "_partial_": True})
    assert partial.func is getattr(nemo_ext, name)
    assert partial.func.__name__ == name


@pytest.mark.parametrize(
    "target",
    [
        "builtins.dict",
        "nemo_ext.FusedMelPreprocessor",
        PREFIX + "accelerate",
        PREFIX + "import_module",
        PREFIX + "__getattr__",
        PREFIX + "__loader__",
        PREFIX + "FusedMelPreprocessor.forward",
    ],
)
def test_nemo_still_refuses_other_targets(target):
    with pytest.raises(UnsafeTargetError):
        safe_instantiate({"_target_": target})


def test_the_collection_holds_no_helper_that_a_checkpoint_could_name():
    collection = importlib.import_module("nemo.collections.ext")
    assert not [name for name in vars(collection) if not name.startswith("__")]


def test_importing_the_package_and_an_idle_entry_point_load_nothing_heavy():
    script = """
import pkgutil, sys, tomllib
with open("pyproject.toml", "rb") as file:
    entry_points = tomllib.load(file)["project"]["entry-points"]
print(pkgutil.resolve_name(entry_points["lightning.pytorch.callbacks_factory"]["nemo_ext"])())
print(sorted(sys.modules.keys() & {"torch", "nemo", "numba", "numpy", "lightning", "omegaconf", "yaml"}))
"""
    assert python("-c", script, env={"NEMO_EXT_CALLBACKS": None}).stdout.split() == ["[]", "[]"]


def trainer_with_file(tmp_path, monkeypatch, text):
    path = tmp_path / "callbacks.yaml"
    if text is not None:
        path.write_text(text, encoding="utf-8-sig")
    monkeypatch.setenv("NEMO_EXT_CALLBACKS", str(path))
    return pl.Trainer(logger=False)


@pytest.mark.parametrize("layout", ["[%s]", "callbacks: [%s]", "trainer: {callbacks: [%s]}"])
def test_the_environment_file_gives_any_trainer_its_callbacks(tmp_path, monkeypatch, layout):
    trainer = trainer_with_file(tmp_path, monkeypatch, layout % f"{{_target_: {PREFIX}FastFrontEnd, backend: torch}}")
    assert [each.backend for each in trainer.callbacks if isinstance(each, nemo_ext.FastFrontEnd)] == ["torch"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "NEMO_EXT_CALLBACKS: cannot read"),
        ("- a\n- [b", "callbacks.yaml, line 2"),
        ("- FastFrontEnd", "must hold a list of entries"),
        (f"- _target_: {PREFIX}FastSpecAugment", "is not a callback"),
        (f"- _target_: {PREFIX}FastFrontend", "did you mean nemo.collections.ext.FastFrontEnd"),
        ("- _target_: builtins.dict", "unsafe target"),
    ],
)
def test_a_bad_environment_file_is_refused(tmp_path, monkeypatch, text, message):
    with pytest.raises(ValueError, match=message):
        trainer_with_file(tmp_path, monkeypatch, text)


def test_type_checkers_see_the_same_exports():
    imports = (node for node in ast.walk(ast.parse(inspect.getsource(nemo_ext))) if isinstance(node, ast.ImportFrom))
    typed = {alias.asname: node.module for node in imports for alias in node.names if alias.asname}
    assert typed == {name: getattr(nemo_ext, name).__module__ for name in nemo_ext.__all__}


@pytest.mark.parametrize("name", nemo_ext.__all__)
def test_a_public_name_has_an_example(name):
    assert "Example:" in getattr(nemo_ext, name).__doc__
