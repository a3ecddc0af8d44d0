"""What offloading saves and costs, on stand-ins of the real models' sizes. It needs only torch."""

from argparse import Namespace
from functools import partial

import torch
from torch import nn

from nemo_ext.cli.measuring.report import Report, Row
from nemo_ext.cli.measuring.timing import compare
from nemo_ext.errors import InputError
from nemo_ext.tts.offload import OffloadedModule

MIB = {"codec": 430, "parakeet": 2318, "titanet": 97, "whisper": 5888}  # In float32; the larger of NVIDIA's codecs.
SETUPS = {"codec": ("codec",), "parakeet": ("codec", "parakeet", "titanet"), "whisper": ("codec", "whisper", "titanet")}
_WIDTH = 1024
_COLUMNS = {
    "Stand-ins": "{models}",
    "Freed, MiB": "{bytes_saved:MiB}",
    "Uploaded, MiB": "{bytes_uploaded:MiB}",
    "Uploads": "{uploads}",
    "Evictions": "{evictions}",
    "Bytes copied back": "{bytes_copied_back}",
    "Added to a pass, ms": "{seconds[ours]:ms}",
    "Time over one pinned copy": "{speed_up[copy]:×}",
    "Speed-up over `.to()` and `.cpu()`": "{time_ratio[round_trip]:×}",
}


def measure(args: Namespace, report: Report) -> None:
    on_gpu = args.device.type == "cuda"
    device, options = args.device if on_gpu else torch.device("meta"), {"rounds": args.rounds, "scale": args.scale}
    report.say("The stand-ins' sizes are constants, not measurements of the real models.")
    try:
        report.table("stand_ins", _COLUMNS, [move(setup, device, **options) for setup in args.setups])
        if on_gpu:
            _real_validation(args, report)
        else:
            report.say("No GPU, so no times: these moves went to torch's meta device.")
    except torch.cuda.OutOfMemoryError as error:
        raise InputError(f"{error}\nChoose smaller --setups or a lower --scale.") from error


def _real_validation(args: Namespace, report: Report) -> None:
    try:
        from nemo_ext.cli.bench.offload import validation
        from nemo_ext.cli.measuring.trainer import bare_trainer
    except ImportError as error:
        report.say(f"Skipped the real validation pass, which needs NeMo's TTS collection: {error}")
        return
    passes = validation.measure(partial(bare_trainer, args.device), rounds=args.rounds, scale=args.scale)
    report.table("validation_pass", validation.COLUMNS, passes)


def stand_in(mib: float) -> nn.Module:
    """Frozen 4 MiB linear layers, `mib` in all. Their memory is never written, so it costs nothing until it moves."""
    rows = max(round(mib * 2**20 / 4 / (_WIDTH + 1)), 1)
    sizes = [min(_WIDTH, rows - done) for done in range(0, rows, _WIDTH)]
    layers = nn.Sequential(*(nn.Linear(_WIDTH, size, device="meta") for size in sizes))
    return layers.to_empty(device="cpu").requires_grad_(False)


def move(setup: str, device: torch.device, *, rounds: int, scale: float = 1.0) -> Row:
    """Move a setup's models as a validation pass does. On the meta device the moves are counted and not timed."""
    sizes = [MIB[name] * scale for name in SETUPS[setup]]
    offloaded = [OffloadedModule(stand_in(size), device) for size in sizes]

    def validation_pass() -> int:
        for model in offloaded:
            model.upload()
        during = _device_bytes(offloaded, device)
        for model in offloaded:
            model.evict()
        return during - _device_bytes(offloaded, device)

    row: Row = {"models": " + ".join(SETUPS[setup]), "bytes_saved": validation_pass()}
    for name in ("uploads", "bytes_uploaded", "evictions", "bytes_copied_back"):
        row[name] = sum(getattr(model.stats, name) for model in offloaded)
    if device.type == "meta":
        return row
    pinned = torch.empty(sum(model.nbytes for model in offloaded), dtype=torch.uint8).pin_memory()
    plain = nn.ModuleList(map(stand_in, sizes))
    contenders = {
        "ours": validation_pass,
        "copy": lambda: pinned.to(device, non_blocking=True),
        "round_trip": lambda: plain.to(device).cpu(),
    }
    return row | compare(contenders, device, rounds=rounds, warmup=2, baseline="ours")


def _device_bytes(offloaded: list[OffloadedModule], device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device)
    return sum(weight.nbytes for model in offloaded for weight in model.module.parameters() if not weight.is_cpu)
