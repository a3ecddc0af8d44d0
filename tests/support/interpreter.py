"""Watching Triton's interpreter. It runs one program at a time, so it shows no race, but it sees every address."""

from contextlib import contextmanager
from unittest import mock

import numpy as np
import torch


def speed_up_interpreter():
    """It patches Triton's language anew at every call of a helper, which is most of its time. Once a launch will do."""
    from triton.runtime import interpreter

    patch_language, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch_language(function)
        return None

    def fresh_launch(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, fresh_launch


class Accesses:
    """What the programs of one launch have touched. It raises at a stray address, and at a race."""

    def __init__(self, launch, watches_races):
        self.launch, self.watches_races, self.furthest = launch, watches_races, 0
        self.outputs = [each for each in launch.outputs if each is not None]
        self.inputs = [each for each in launch.inputs if isinstance(each, torch.Tensor)]
        self.programs = {}  # for each output, who has read and who has written each cell

    def note(self, kind, addresses, program):
        if not addresses.size:
            return
        for index, tensor in enumerate(self.outputs + (self.inputs if kind == "load" else [])):
            if (cells := _cells_of(tensor, addresses)) is not None:
                self.furthest = max(self.furthest, int(cells.max()))
                if self.watches_races and index < len(self.outputs) and kind != "atomic":
                    self._check_race(kind, index, cells, program)
                return
        raise AssertionError(f"a {kind} of {self.launch.kernel.__name__} leaves the tensors that it may touch")

    def _check_race(self, kind, index, cells, program):
        nobody, several = -1, -2
        if index not in self.programs:
            self.programs[index] = np.full((2, self.outputs[index].numel()), nobody)
        readers, writers = self.programs[index]
        for others in [writers[cells]] + ([readers[cells]] if kind == "store" else []):
            if ((others != nobody) & (others != program)).any():
                raise AssertionError(f"two programs of {self.launch.kernel.__name__} race for a cell")
        if kind == "store":
            writers[cells] = program
        else:
            readers[cells] = np.where((readers[cells] == nobody) | (readers[cells] == program), program, several)


def _cells_of(tensor, addresses):
    """The addresses as indices of the tensor's cells, or None if any is no cell of it."""
    offsets, misalignment = np.divmod(addresses.astype(np.int64) - tensor.data_ptr(), tensor.element_size())
    if offsets.min() < 0 or misalignment.any() or not tensor.numel():
        return None
    cells = np.zeros_like(offsets)
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True), reverse=True):
        if size > 1 and stride:
            index, offsets = np.divmod(offsets, stride)
            if index.max() >= size:
                return None
            cells = cells * size + index
    return None if offsets.any() else cells


@contextmanager
def checked_accesses(*, watches_races=True):
    """Check every interpreted launch in the block, and yield the list of their `Accesses`.

    New tensors hold NaN meanwhile, so a cell that no program writes shows in the result.
    """
    from triton.runtime.interpreter import interpreter_builder as builder

    from nemo_ext.ops.triton_tools import recorded_launches

    def checking(kind, name, pointers_at, mask_at):
        access = getattr(builder, name)

        def checked(*args):
            if not seen or seen[-1].launch is not launches[-1]:
                seen.append(Accesses(launches[-1], watches_races))
            addresses, mask = np.broadcast_arrays(args[pointers_at].data, args[mask_at].data)
            seen[-1].note(kind, addresses[mask.astype(bool)], builder.grid_idx[0])
            return access(*args)

        return mock.patch.object(builder, name, checked)

    seen, was_deterministic = [], torch.are_deterministic_algorithms_enabled()
    with (
        recorded_launches() as launches,
        checking("load", "create_masked_load", 0, 1),
        checking("store", "create_masked_store", 0, 2),
        checking("atomic", "create_atomic_rmw", 1, 3),
    ):
        torch.use_deterministic_algorithms(watches_races)
        try:
            yield seen
        finally:
            torch.use_deterministic_algorithms(was_deterministic)
