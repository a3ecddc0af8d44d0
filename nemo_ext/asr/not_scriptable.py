"""A plain refusal of `torch.jit.script`, in the place of its error about some line of our source."""

from typing import NoReturn

from nemo_ext.errors import InputError


class NotScriptable:
    def __prepare_scriptable__(self) -> NoReturn:
        raise InputError(
            f"torch.jit.script cannot compile {type(self).__name__}, which picks its kernels in Python; "
            "use torch.jit.trace, torch.compile, or the preprocessor's export('front_end.ts')."
        )
