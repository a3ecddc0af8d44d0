"""What offloading saves and costs, on stand-ins of the real models' sizes. Needs only torch."""

from dataclasses import dataclass

import torch
from torch import nn

from nemo_ext.cli.measuring.report import table
from nemo_ext.cli.measuring.timing import Spread, interleave
from nemo_ext.ops.activation_budget import format_bytes
from nemo_ext.tts.offload import OffloadedModule

MIB = {"codec": 430, "parakeet": 2318, "titanet": 97, "whisper": 5888}  # In float32; the larger of NVIDIA's codecs.
SETUPS = {"codec": ("codec",), "parakeet": ("codec", "parakeet", "titanet"), "whisper": ("codec", "whisper", "titanet")}
_WIDTH = 1024


@dataclass(frozen=True)
class Times:
    """Seconds for one validation pass's moves, and their ratios to two peers."""

    ours: Spread
    one_pinned_copy: Spread
    round_trip: Spread
    times_one_copy: Spread
    times_faster_than_round_trip: Spread


@dataclass(frozen=True)
class Result:
    """One setup's memory, and the moves of one validation pass."""

    setup: str
    bytes_saved: int
    uploads: int
    bytes_uploaded: int
    evictions: int
    bytes_copied_back: int
    times: Times | None


def stand_in(mib: float) -> nn.Module:
    """Frozen 4 MiB linear layers, `mib` in all. Their memory is never written, so it costs nothing until it moves."""
    rows = max(round(mib * 2**20 / 4 / (_WIDTH + 1)), 1)
    sizes = [min(_WIDTH, rows - done) for done in range(0, rows, _WIDTH)]
    layers = nn.Sequential(*(nn.Linear(_WIDTH, size, device="meta") for size in sizes))
    return layers.to_empty(device="cpu").requires_grad_(False)


def measure(setup: str, device: torch.device, *, rounds: int, scale: float = 1.0) -> Result:
    """Move a setup's models as a validation pass does. The meta device counts the moves and takes no times."""
    sizes = [MIB[name] * scale for name in SETUPS[setup]]
    offloaded = [OffloadedModule(stand_in(size), device) for size in sizes]

    def validation_pass() -> int:
        for model in offloaded:
            model.upload()
        during = _device_bytes(offloaded, device)
        for model in offloaded:
            model.evict()
        return during - _device_bytes(offloaded, device)

    saved = validation_pass()
    stats = [model.stats for model in offloaded]
    times = None
    if device.type != "meta":
        pinned = torch.empty(sum(model.nbytes for model in offloaded), dtype=torch.uint8).pin_memory()
        plain = nn.ModuleList(map(stand_in, sizes))
        contenders = {
            "ours": validation_pass,
            "copy": lambda: pinned.to(device, non_blocking=True),
            "round trip": lambda: plain.to(device).cpu(),
        }
        seconds = interleave(contenders, rounds=rounds, device=device)
        times = Times(
            ours=Spread.of(seconds["ours"]),
            one_pinned_copy=Spread.of(seconds["copy"]),
            round_trip=Spread.of(seconds["round trip"]),
            times_one_copy=Spread.of_ratio(seconds["ours"], seconds["copy"]),
            times_faster_than_round_trip=Spread.of_ratio(seconds["round trip"], seconds["ours"]),
        )
    return Result(
        setup=setup,
        bytes_saved=saved,
        uploads=sum(one.uploads for one in stats),
        bytes_uploaded=sum(one.bytes_uploaded for one in stats),
        evictions=sum(one.evictions for one in stats),
        bytes_copied_back=sum(one.bytes_copied_back for one in stats),
        times=times,
    )


def _device_bytes(offloaded: list[OffloadedModule], device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device)
    return sum(weight.nbytes for model in offloaded for weight in model.module.parameters() if not weight.is_cpu)


def describe(results: list[Result]) -> str:
    moves = table(
        ("Models", "Device memory saved", "Uploads a pass", "Bytes uploaded", "Evictions", "Bytes copied back"),
        (
            (
                " + ".join(SETUPS[one.setup]),
                format_bytes(one.bytes_saved),
                one.uploads,
                format_bytes(one.bytes_uploaded),
                one.evictions,
                one.bytes_copied_back,
            )
            for one in results
        ),
    )
    moves += (
        "\n\nThese are stand-ins, whose sizes are constants chosen to match the real models', not measurements of them."
    )
    timed = [(one.setup, *_time_cells(one.times)) for one in results if one.times]
    if not timed:
        return f"{moves}\n\nNo GPU, so no times: these moves went to torch's meta device."
    header = (
        "Setup",
        "Added to a pass",
        "One pinned copy",
        "`.to()` and `.cpu()`",
        "Times one copy",
        "Times faster than the round trip",
    )
    return f"{moves}\n\n{table(header, timed)}"


def _time_cells(times: Times) -> list[str]:
    return [
        *(spread.format(" ms", 1000, 1) for spread in (times.ours, times.one_pinned_copy, times.round_trip)),
        times.times_one_copy.format(),
        times.times_faster_than_round_trip.format(),
    ]
