"""One adapter for each family of models: a batch's utterances, the loss terms and the scores."""

from nemo_ext.training.families.base import Family
from nemo_ext.training.families.canary import CanaryFamily
from nemo_ext.training.families.ctc_transducer import CtcFamily, HybridFamily, TransducerFamily
from nemo_ext.training.families.emtts import EmttsFamily

# A hybrid is a transducer too, so it comes first.
_FAMILIES: tuple[type[Family], ...] = (CtcFamily, HybridFamily, TransducerFamily, CanaryFamily, EmttsFamily)


def family_of(model: object) -> Family | None:
    """The adapter for `model`; None for a model of no known family."""
    return next((family(model) for family in _FAMILIES if family.matches(model)), None)
