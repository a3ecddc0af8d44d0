"""The parts of `nemo-ext bench batching`, measured and printed in turn."""

from pathlib import Path
from typing import Any

from nemo_ext.files import check_output
from nemo_ext.quiet_nemo import import_nemo_quietly


def run_suite(
    manifest: Path | None,
    batchings: list[str],
    planned: int,
    device_name: str | None,
    json: Path | None,
    **training: Any,
) -> None:
    if json:
        check_output(json)

    from nemo_ext.cli.bench.batching import plans as batching_plans
    from nemo_ext.cli.measuring import report, timing
    from nemo_ext.cli.measuring.device import chosen_device
    from nemo_ext.training.manifests.manifest import read_manifest

    if manifest:
        list(read_manifest(manifest, need_text=True))  # Fail now, not after the first part.
    device = chosen_device(device_name)
    print(f"{report.hardware(device)}\n")
    paddings = [batching_plans.measure_padding(profile) for profile in batching_plans.PROFILES]
    planning = batching_plans.measure_planning(planned)
    plan_tables = batching_plans.describe(paddings, planning)
    print(f"{plan_tables}\n", flush=True)

    import_nemo_quietly()
    from nemo_ext.cli.bench.batching import measure as batching

    timing.keep_allocator_warm()
    runs = batching.measure(manifest, batchings=[*dict.fromkeys(batchings), "default"], device=device, **training)
    training_table = batching.describe(runs)
    print(training_table)
    if json:
        results = {"padding": paddings, "planning": planning, "training": runs}
        report.write_json(json, results, device, tables=f"{plan_tables}\n\n{training_table}")
