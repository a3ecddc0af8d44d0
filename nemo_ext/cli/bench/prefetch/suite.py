"""The parts of `nemo-ext bench prefetch`, measured and printed in turn."""

import importlib.util
from pathlib import Path

from nemo_ext.files import check_output
from nemo_ext.quiet_nemo import import_nemo_quietly


def run_suite(
    manifest: Path | None,
    device_name: str | None,
    json: Path | None,
    *,
    synthetic_only: bool,
    rounds: int,
    batches: int,
) -> None:
    if json:
        check_output(json)

    from nemo_ext.cli.bench.prefetch import measure as prefetch
    from nemo_ext.cli.measuring import report, timing
    from nemo_ext.cli.measuring.device import chosen_device
    from nemo_ext.training.manifests.manifest import read_manifest

    if manifest:
        list(read_manifest(manifest, need_text=True))  # Fail now, not after the synthetic cases.
    device = chosen_device(device_name)
    timing.keep_allocator_warm()
    print(f"{report.hardware(device)}\n", flush=True)
    timings = prefetch.measure(device, rounds=rounds, batches=batches)
    if importlib.util.find_spec("nemo") is None:
        print("NeMo is not installed, so its loader is left out.\n")
    elif not synthetic_only:
        import_nemo_quietly()
        from nemo_ext.cli.bench.prefetch import nemo_loader as prefetch_nemo

        timings.append(prefetch_nemo.measure(manifest, device, rounds=rounds, batches=batches))
    tables = prefetch.describe(timings)
    print(tables)
    if json:
        report.write_json(json, timings, device, tables=tables)
