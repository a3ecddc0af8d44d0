import pytest

from nemo_ext import Accelerate
from nemo_ext.errors import InputError
from nemo_ext.switch.choices import choices_from_environment
from nemo_ext.switch.from_environment import callbacks_from_environment


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("1", {}),
        (" True ", {}),
        ("+exact_evaluation,-encoder", {"exact_evaluation": True, "encoder": False}),
        ("1, bucketing -joint,", {"bucketing": True, "joint": False}),
    ],
)
def test_the_variable_names_features(monkeypatch, text, named):
    monkeypatch.setenv("NEMO_EXT", text)
    assert choices_from_environment().named == named


def test_options_are_typed_as_in_yaml(monkeypatch):
    monkeypatch.setenv("NEMO_EXT", "encoder.recompute = True, +joint.gradient_tolerance=1e-6 bucketing.seed=null")
    choices = choices_from_environment()
    typed = {"encoder": {"recompute": True}, "joint": {"gradient_tolerance": 1e-6}, "bucketing": {"seed": None}}
    assert (choices.options, choices.named, choices.disabled_reason("bucketing")) == (typed, {"joint": True}, None)


@pytest.mark.parametrize("text", ["", "0", "off", "False"])
def test_off_adds_no_callback(monkeypatch, text):
    monkeypatch.setenv("NEMO_EXT", text)
    assert callbacks_from_environment() == []


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("-encodr", "did you mean 'encoder'"),
        ("+exact-evaluation", "did you mean 'exact_evaluation'"),
        ("+joint,-joint", "both on and off"),
        ("2", "no feature '2'"),
        ("encoder.recompte=true", "did you mean 'recompute'"),
        ("encodr.recompute=true", "did you mean 'encoder'"),
        ("encoder.recompute=7", "encoder: recompute=7"),
        ("encoder.recompute", "feature.option=value"),
        ("encoder=false", "feature.option=value"),
        ("encoder.recompute=true,-encoder", "both on and off"),
        ("prefetch.depth=1,prefetch.depth=2", "two values"),
        ("prefetch.depth=0", "depth=0"),
        ("joint.gradient_tolerance='1e-7'", "without quotes"),
        ("spec_augment.sampling=even", "sampling='even'"),
        ("tts_step.depth=1", "it has none"),
        ("front_end.backend=[", "not YAML"),
    ],
)
def test_a_mistake_in_the_variable_is_an_error(monkeypatch, text, message):
    monkeypatch.setenv("NEMO_EXT", text)
    with pytest.raises(InputError, match=message):
        callbacks_from_environment()


@pytest.mark.parametrize(
    ("options", "message"), [({"prefech": False}, "'prefetch'"), ({"joint": "no"}, "true or false")]
)
def test_a_mistake_in_the_arguments_is_an_error(options, message):
    with pytest.raises(InputError, match=message):
        Accelerate(**options)
