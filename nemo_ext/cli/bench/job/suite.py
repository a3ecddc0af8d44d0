"""The parts of `nemo-ext bench job`, measured and printed in turn."""

import sys
import tempfile
from pathlib import Path

from nemo_ext.cli.bench.job import measure as job
from nemo_ext.cli.bench.job.data import write_utterances
from nemo_ext.cli.measuring import report
from nemo_ext.cli.measuring.timing import keep_allocator_warm

_BATCHES_IN_THE_EPOCH = 24


def run_suite(jobs: list[str], setting: job.Setting, speech: Path | None, json: Path | None) -> None:
    keep_allocator_warm()
    model = f"FastConformer, {setting.layers} layers of width {setting.width} (Large has 17 of 512)"
    data = f"batch {setting.batch_size} of {'recorded' if speech else 'synthesised'} speech"
    caption = f"{model}; {data}; {setting.rounds} rounds."
    print(f"{report.hardware(setting.device)}\n{caption}\n", flush=True)
    results = []
    with tempfile.TemporaryDirectory() as folder:
        batches = max(_BATCHES_IN_THE_EPOCH, 2 * setting.rounds)
        manifest = write_utterances(Path(folder), speech, batches * setting.batch_size)
        for name in jobs:
            head, _, loader = name.partition("-")
            if head == "transcribe":
                results.append(job.measure_transcribing(manifest, setting))
            else:
                results.append(job.measure_training(head, manifest, setting, lhotse=loader == "lhotse"))
            print(f"{results[-1].job}: {results[-1].speed_up.format('×')}", file=sys.stderr, flush=True)
            if json:
                report.write_json(json, results, setting.device, tables=f"{caption}\n\n{job.describe(results)}")
    print(job.describe(results))
