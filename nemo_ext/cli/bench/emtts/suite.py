"""The parts of `nemo-ext bench emtts`, measured and printed."""

from pathlib import Path

from nemo_ext.checks import require
from nemo_ext.files import check_output
from nemo_ext.quiet_nemo import import_nemo_quietly


def run_suite(width: int, layers: int, rows: int, rounds: int, device_name: str | None, json: Path | None) -> None:
    require(width % 24 == 0, "--width", width, "a multiple of 24")
    if json:
        check_output(json)
    import_nemo_quietly()
    from nemo_ext.cli.bench.emtts import measure as emtts
    from nemo_ext.cli.bench.emtts import memory as emtts_memory
    from nemo_ext.cli.measuring import report
    from nemo_ext.cli.measuring.device import chosen_device
    from nemo_ext.cli.measuring.timing import keep_allocator_warm

    device = chosen_device(device_name)
    keep_allocator_warm()
    print(f"{report.hardware(device)}\n", flush=True)
    result = emtts.measure(emtts.Shape(width, layers, rows), device, rounds=rounds)
    print(tables := emtts.describe(result), flush=True)
    print(memory := f"\n{emtts_memory.describe(emtts_memory.kept_at_real_size())}")
    if json:
        report.write_json(json, result, device, tables=f"{tables}\n{memory}")
