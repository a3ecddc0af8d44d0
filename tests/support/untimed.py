from unittest import mock

from nemo_ext.switch import choices


def timing_only_by_name():
    """Or the clock would decide which modules of a tiny model a test runs."""
    return mock.patch.object(choices, "BY_NAME_ONLY", (*choices.BY_NAME_ONLY, "timing"))
