"""One adapter for each family of models: a batch's utterances, the loss terms and the scores."""

from nemo_ext.training.families.base import Family
from nemo_ext.training.families.canary import CanaryFamily
from nemo_ext.training.families.ctc import CtcFamily
from nemo_ext.training.families.emtts import EmttsFamily
from nemo_ext.training.families.hybrid import HybridFamily
from nemo_ext.training.families.transducer import TransducerFamily

# A hybrid is a transducer too, so it comes first.
_FAMILIES: tuple[type[Family], ...] = (CtcFamily, HybridFamily, TransducerFamily, CanaryFamily, EmttsFamily)


def family_of(model: object) -> Family | None:
    return next((family(model) for family in _FAMILIES if family.serves(model)), None)
