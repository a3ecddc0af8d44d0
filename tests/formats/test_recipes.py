import gzip
import io
import resource
import signal
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor

import hydra
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from nemo.utils.model_utils import maybe_update_config_version
from omegaconf import OmegaConf

from nemo_ext.cli.formats.budget import within_budget
from nemo_ext.cli.formats.recipes import as_override, load_recipe, section
from nemo_ext.config_files import count_values, parse_yaml, to_yaml
from nemo_ext.errors import InputError
from nemo_ext.files import recipe_path

SEEDED = settings(derandomize=True, max_examples=40, deadline=None, database=None)
TEXT = st.text("ab1e.\\'\" \t\n,:=[]{}#~ж😀\x85\u2028", max_size=6) | st.sampled_from(
    ["y", "no", "null", "1e-5", "inf"]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TEXT,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.text("a:, =\\", max_size=3).map("k{}z".format), inner, max_size=3)
    ),
    max_leaves=6,
)


def model_of(tmp_path, content, *overrides, name="c.yaml"):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return section(load_recipe(tmp_path / name, overrides), "model", name)


def archive_of(*members):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
        for name, text in members:
            header = tarfile.TarInfo(name)
            header.size = len(text)
            archive.addfile(header, io.BytesIO(text.encode()))
    return packed.getvalue()


@SEEDED
@given(VALUES)
def test_yaml_is_read_and_written_as_omegaconf_does(value):
    config = {"key": value}
    assert repr(OmegaConf.to_container(OmegaConf.create(to_yaml(config)))) == repr(config)
    theirs = OmegaConf.to_yaml(config)
    assert repr(parse_yaml(theirs.encode(), "")) == repr(OmegaConf.to_container(OmegaConf.create(theirs)))


@SEEDED
@given(VALUES)
@example([r"encoder\.layers\.\d+", "a\tb", r"\${name}", "${name}", float("inf"), {"a:b,c": "ends\\"}])
def test_hydra_reads_an_override_back_as_the_same_value(value):
    recipe = load_recipe(recipe_path("tts/tiny.yaml"), [f"++k={as_override([value])}"])
    assert repr(OmegaConf.to_container(recipe.k)) == repr([value])


@pytest.mark.parametrize("key", ["ж", "a#b", "1", "true", "it's"])
def test_a_key_that_hydra_cannot_spell_is_not_spelt_wrongly(key):
    assert as_override({key: 1}) is None


def nested(step, first="a0: &a0 [x]\n"):
    return first + "".join(f"a{n}: &a{n} {step(n - 1)}\n" for n in range(1, 10))


ALIASES = nested(lambda n: "[" + f"*a{n}, " * 9 + "]")
USE = "model: {preprocessor: '${a9}'}"
ENDLESS = {
    "aliases": (ALIASES + "model: {}", "more than 150,000 values"),
    "merges": (nested(lambda n: "{<<: [" + f"*a{n}, " * 9 + "]}", "a0: &a0 {k: v}\n") + "model: {}", "150,000 values"),
    "an alias in itself": ("model: &a [*a]", "more than 150,000 values"),
    "interpolated lists": (nested(lambda n: "[" + f"'${{a{n}}}', " * 9 + "]") + USE, "expands without end"),
    "a text of 10 GB": ("model: {a: '${multiply:x,10000000000}'}", "expands without end"),
    "defaults that double": ("defaults: [double0]\nmodel: {}", "nearly without end"),
    "a default listed many times": (
        f"defaults: {[f'wide@k{n}' for n in range(200)]}\nmodel: {{}}",
        "with its defaults",
    ),
    "a section in itself": ("model: {a: {b: '${model}'}}", "itself|parent"),
    "12 MB": ("model: {labels: [" + "a, " * 4_000_000 + "]}", "more than 4,194,304 bytes"),
    "12 MB gzipped": (gzip.compress(b" " * 12_000_000), "more than 4,194,304 bytes"),
    "12 MB through aliases": (f"a: &a {'x' * 12_000}\nmodel: [{'*a, ' * 1000}]", "more than 4,194,304 bytes"),
    "interpolations": ("a: &a ${b}\nmodel: [" + "*a, " * 2000 + "]", "more than 2,000 interpolations"),
    "depth": ("model: " + "[" * 1_000_000, "more than 50 levels|nesting depth"),
    "aliases in a default": ("defaults: [aliases]\nmodel: {}", "aliases.yaml holds more than"),
    "a default that lists itself": ("defaults: [c]\nmodel: {}", "leads back to itself"),
    "aliases in an archive": (archive_of(("model_config.yaml", ALIASES)), "more than 150,000 values"),
    "a cut gzip": (gzip.compress(b"model: {a: 1}")[:-6], "c.yaml is damaged or cut short"),
    "a control character": ("model:\n  a: \x01", "line 2: control characters are not allowed"),
    "latin-1": ("model:\n  a: café au lait".encode("latin-1"), "line 2: .*save the file as plain UTF-8"),
}


@pytest.mark.timeout(60)
@pytest.mark.parametrize("kind", ENDLESS)
def test_an_endless_or_damaged_config_is_refused_with_its_cause(tmp_path, monkeypatch, kind):
    (tmp_path / "aliases.yaml").write_text(ALIASES)
    (tmp_path / "wide.yaml").write_text(f"labels: {list(range(1000))}")
    for n in range(20):
        (tmp_path / f"double{n}.yaml").write_text(f"defaults: [double{n + 1}@a, double{n + 1}@b]" if n < 19 else "a: 1")
    content, cause = ENDLESS[kind]
    if "without end" in cause:
        monkeypatch.setattr("nemo_ext.cli.formats.budget._SECONDS", 0.5)  # each would use up any budget
    with pytest.raises(InputError, match=cause):
        model_of(tmp_path, content)


def test_a_budget_leaves_the_process_as_it_was_and_a_broken_value_matters_only_where_it_is_read(tmp_path):
    def state():
        return (
            resource.getrlimit(resource.RLIMIT_AS),
            signal.getsignal(signal.SIGPROF),
            signal.getitimer(signal.ITIMER_PROF),
        )

    before = state()
    assert model_of(tmp_path, "unread: ${nowhere}\nmodel: {a: 1}") == {"a": 1}
    assert state() == before


BULK = {"flat": list(range(5000)), "nested": [[0] * 70] * 70, "keys": dict.fromkeys(range(5000), 1)}


@pytest.mark.parametrize(
    ("bulk", "runaway", "defaults"),
    [("flat", "own", []), ("nested", "own", ["large"]), ("keys", "base", ["base"]), ("flat", "defaults", ["c"])],
)
def test_a_runaway_is_refused_before_a_large_recipe_is_built(tmp_path, monkeypatch, bulk, runaway, defaults):
    built, create = [], OmegaConf.create
    monkeypatch.setattr(OmegaConf, "create", lambda *a, **k: built.append(count_values(list(a))) or create(*a, **k))
    monkeypatch.setattr("nemo_ext.cli.formats.budget._SECONDS", 0.5)
    texts = nested(lambda n: f"${{a{n}}}" * 9, "a0: x\n")
    (tmp_path / "base.yaml").write_text(texts)
    (tmp_path / "large.yaml").write_text(f"labels: {BULK['flat']}")
    listing = f"defaults: {[*defaults, '_self_']}\n" if defaults else ""
    with pytest.raises(InputError, match="without end"):
        model_of(tmp_path, listing + texts * (runaway == "own") + f"model: {{labels: {BULK[bulk]}}}")
    assert max(built) < 500


def test_a_large_recipe_keeps_the_meaning_of_its_interpolations(tmp_path):
    model = model_of(tmp_path, f"model: {{labels: {list(range(3000))}, pair: [1, 2, '${{model.pair.1}}']}}")
    assert model == {"labels": list(range(3000)), "pair": [1, 2, 2]}


@pytest.mark.parametrize("defaults", ["", "defaults: [_self_]\n"])
@pytest.mark.parametrize(
    ("override", "labels"), [("model.labels=[7]", [7]), ("+model.labels=[7]", [7]), ("~model.labels", None)]
)
def test_a_long_list_can_be_replaced_or_deleted(tmp_path, defaults, override, labels):
    assert model_of(tmp_path, f"{defaults}model: {{labels: {list(range(21))}}}", override).get("labels") == labels


def test_a_long_list_is_merged_overridden_and_indexed_as_by_hydra(tmp_path):
    (tmp_path / "group").mkdir()
    (tmp_path / "group/base.yaml").write_text(f"# @package model\nshort: [1]\nlong: {list(range(50))}")
    text = f"defaults: [group: base, _self_]\nmodel: {{short: {list(range(20))}, last: '${{model.long.49}}'}}"
    ours = model_of(tmp_path, text, "model.long.49=7")
    with hydra.initialize_config_dir(str(tmp_path), version_base="1.1"):
        assert ours == OmegaConf.to_container(hydra.compose("c", ["model.long.49=7"]).model, resolve=True)
    assert ours["last"] == 7


def test_other_threads_spend_none_of_a_budget():
    def burn():
        end = time.thread_time() + 0.5
        while time.thread_time() < end:
            pass

    def wait():
        with ThreadPoolExecutor(1) as pool:
            work = pool.submit(burn)
            while not work.done():
                time.sleep(0.02)

    within_budget(wait, "spent", more_seconds=-1.8)
    with pytest.raises(InputError, match="spent"):
        within_budget(burn, "spent", more_seconds=-1.8)


def test_old_sections_mean_what_nemo_makes_of_them(tmp_path):
    old = "preprocessor: {cls: a.B, params: {features: 64, inner: {cls: c.D, params: {}}}}\nitems: [1]"
    expected = OmegaConf.to_container(maybe_update_config_version(OmegaConf.create(old)))
    assert model_of(tmp_path, archive_of(("./model_config.yaml", old)), name="old.nemo") == expected


def test_an_archive_of_any_name_gives_the_config_that_nemo_would_unpack(tmp_path):
    members = [("model_config.yaml", "a: 1"), ("./model_config.yaml", "a: 2"), ("inner/model_config.yaml", "a: 3")]
    assert model_of(tmp_path, gzip.compress(archive_of(*members)), name="model.bin") == {"a": 2}


@pytest.mark.parametrize("override", ["rate=8000", "model.rate=8000", "++rate=8000"])
def test_an_override_of_a_bare_config_reaches_its_interpolations(tmp_path, override):
    model = model_of(tmp_path, "rate: 16000\npreprocessor: {sample_rate: '${rate}'}", override)
    assert model["preprocessor"] == {"sample_rate": 8000}


def test_a_bare_config_keeps_what_its_defaults_bring(tmp_path):
    (tmp_path / "base.yaml").write_text("preprocessor: {features: 80, dither: 0}")
    model = model_of(tmp_path, "defaults: [base, _self_]\npreprocessor: {features: 7}")
    assert model == {"preprocessor": {"features": 7, "dither": 0}}


def test_the_resolvers_and_groups_of_a_training_script_work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "size").mkdir()
    (tmp_path / "size/big.yaml").write_text("width: 3")
    recipe = "model: {a: '${multiply:${size.width},2}', b: '${sum:1,2}', c: '${hydra:runtime.cwd}/m.json'}"
    assert model_of(tmp_path, recipe, "+size=big") == {"a": 6, "b": 3, "c": f"{tmp_path}/m.json"}


def test_an_override_of_a_misspelt_key_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"Could not override 'model\.rat'"):
        model_of(tmp_path, "model: {rate: 1}", "model.rat=2")


def test_levels_that_aliases_add_count_against_the_limit():
    def chain(links):
        return "\n".join(["a0: &a0 [1]", *(f"a{n}: &a{n} [*a{n - 1}]" for n in range(1, links))]).encode()

    assert len(parse_yaml(chain(49), "chain.yaml")) == 49
    with pytest.raises(InputError, match="more than 50 levels"):
        parse_yaml(chain(50), "chain.yaml")
