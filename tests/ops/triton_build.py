"""Builds every kernel variant for real chips with no GPU, and prints what each needs. Run as a module."""

import itertools
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from nemo_ext.ops.log_mel import cuda as log_mel
from nemo_ext.ops.log_mel.reference import LogMelOptions
from nemo_ext.ops.masks import cuda as masks
from nemo_ext.ops.masks.reference import Masks, SpanDraws
from nemo_ext.ops.masks.sampler import MaskSampler
from nemo_ext.ops.masks.settings import MaskSettings
from nemo_ext.ops.normalize import cuda as normalize
from nemo_ext.ops.normalize.options import ALL_FEATURES, FIXED, PER_FEATURE
from nemo_ext.ops.triton_tools import recorded_launches


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def launches(batch, samples):
    """Each compile-time switch both ways, each recipe's sizes, and each dtype."""
    audio, lengths, frames = meta(batch, samples), meta(batch, dtype=torch.int64), samples // 160
    front_ends = [
        (LogMelOptions(dither=1e-5, normalize=PER_FEATURE), 400, 80, torch.float32, None),
        (LogMelOptions(normalize=PER_FEATURE), 320, 64, torch.bfloat16, lengths),
        (LogMelOptions(log=False), 400, 128, torch.float16, None),
        (LogMelOptions(1024, 256, 512, power=1.0, clamp=True, dither=1e-5), 1024, 80, torch.bfloat16, None),
        (LogMelOptions(2048, 512, 1024, power=1.0), 2048, 80, torch.float32, None),
    ]
    with recorded_launches() as recorded:
        for options, taps, mels, dtype, limits in front_ends:
            log_mel.log_mel(
                audio, lengths, meta(taps), meta(1, mels, options.n_fft // 2 + 1), None, limits, options, dtype
            )
        for kind, dtype in zip(
            (PER_FEATURE, ALL_FEATURES, FIXED), (torch.float16, torch.bfloat16, torch.float32), strict=True
        ):
            normalize.normalize(
                meta(batch, 80, frames, dtype=dtype), lengths, kind, meta(2, 80) if kind == FIXED else None, None
            )
            for fill, inplace in ((0.0, False), (meta(batch), True)):
                boxes = Masks(meta(batch, 12, 4, dtype=torch.int32), 10, 2)
                masks.apply_masks(meta(batch, 80, frames, dtype=dtype), lengths, boxes, fill, inplace)
            features = meta(batch, 80, frames, dtype=dtype)
            masks.warp(features, lengths, meta(batch, 2))
            masks.row_means(features, lengths)
        for options in (
            {"sampling": "balanced", "time_width": 0.05, "time_mask_rate": 0.04, "time_warp": 5},
            {"sampling": "balanced", "max_masked_share": 1.0},
            {"time_warp": 5},
            {"probability": 0.5},
        ):
            MaskSampler(MaskSettings(freq_masks=2, time_masks=10, **options)).draw(lengths, 80, frames, "triton")
        for width in (25, 0.05):
            masks.place_spans(SpanDraws.draw(batch, 10, 2, audio.device), lengths, 80, frames, width, 27)
    return recorded


def specialization(launch, backend):
    """What Triton's own launcher would key its cache on."""
    bind = create_function_from_signature(launch.kernel.signature, launch.kernel.params, backend)
    return bind(*launch.outputs, *launch.inputs, **launch.constants)[1]


def lanes_along_last_axis(ttgir):
    """For each load of a tile, how many of a warp's 32 threads read along its last axis."""
    lanes = dict(re.findall(r"^(#\w+) = #ttg.blocked<.*threadsPerWarp = \[\d+, (\d+)\]", ttgir, re.MULTILINE))
    return [int(lanes.get(layout, 0)) for layout in re.findall(r"tt\.load .*: tensor<\d+x\d+x\S+, (#\w+)>", ttgir)]


def build(launch, target):
    """As Triton's own launcher would compile it, with what that knows of the pointers' alignment."""
    names, backend = launch.kernel.arg_names, make_backend(target)
    kinds, values = zip(*specialization(launch, backend), strict=True)
    constants = {name: value for name, kind, value in zip(names, kinds, values, strict=True) if kind == "constexpr"}
    attributes = {(index,): backend.parse_attr(value) for index, value in enumerate(values) if isinstance(value, str)}
    options = {name: value for name, value in launch.constants.items() if name not in names}
    source = ASTSource(launch.kernel, dict(zip(names, kinds, strict=True)), constants, attributes)
    compiled = triton.compile(source, target=target, options=options)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(compiled.asm["ptx"])
        chip = re.search(r"\.target (\w+)", compiled.asm["ptx"])[1]
        command = [get_ptxas(target.arch).path, "-v", f"--gpu-name={chip}", "kernel.ptx"]
        log = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
    return {
        "kernel": launch.kernel.__name__,
        "chip": target.arch,
        "shared_bytes": compiled.metadata.shared,
        "registers": int(re.search(r"Used (\d+) registers", log)[1]),
        "spilled_bytes": sum(map(int, re.search(r"(\d+) bytes spill stores, (\d+) bytes spill loads", log).groups())),
        "vector_loads": len(re.findall(r"ld\.global\S*\.v[248]\.b(?:32|64)|cp\.async\.c", compiled.asm["ptx"])),
        "uses_tf32": "tf32" in compiled.asm["ptx"],
        "lanes_along_last_axis": lanes_along_last_axis(compiled.asm["ttgir"]),
    }


if __name__ == "__main__":
    targets = [GPUTarget("cuda", chip, 32) for chip in (80, 90)]
    shapes = [(32, 256_000), (1, 1601), (7, 16 * 160), (40_000, 256_001), (1, 2**31 + 5)]
    keys = {repr([specialization(each, make_backend(targets[0])) for each in launches(*shape)]) for shape in shapes}
    # Launches that differ only at run time are one kernel.
    distinct = {
        repr((each.kernel.__name__, specialization(each, make_backend(targets[0])))): each
        for each in launches(*shapes[0])
    }
    builds = [build(launch, target) for launch, target in itertools.product(distinct.values(), targets)]
    json.dump({"builds": builds, "specializations": len(keys)}, sys.stdout)
