"""Time real Trainer.fit steps and transcription of a FastConformer, stock against NEMO_EXT=1, on the same batches.

Stock's transducer loss is free of charge, because it is slow on a CPU for reasons that do not hold on a GPU.
"""

import argparse
from pathlib import Path

from nemo_ext.checks import require
from nemo_ext.cli.arguments import positive
from nemo_ext.files import check_output
from nemo_ext.quiet_nemo import import_nemo_quietly

JOBS = ("ctc", "hybrid", "ctc-lhotse", "hybrid-lhotse", "transcribe")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS, metavar="JOB", help=f"of: {', '.join(JOBS)}")
    parser.add_argument("--manifest", type=Path, help="speech to cut the utterances from (default: synthetic digits)")
    parser.add_argument("--layers", type=positive, default=17, help="of the encoder (default: %(default)s)")
    parser.add_argument("--width", type=positive, default=512, help="of the encoder (default: %(default)s)")
    parser.add_argument("--batch-size", type=positive, default=16, help="default: %(default)s")
    parser.add_argument("--rounds", type=positive, default=3, help="timed batches of each job (default: %(default)s)")
    parser.add_argument("--device", help="cpu or cuda[:N] (default: cuda if there is one)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also save the results, after each job")


def run(args: argparse.Namespace) -> None:
    from nemo_ext.cli.measuring.device import chosen_device
    from nemo_ext.training.manifests.manifest import read_manifest

    require(args.width % 16 == 0, "--width", args.width, "a multiple of 16")
    if args.json:
        check_output(args.json, keeping=[args.manifest])
    if args.manifest:
        list(read_manifest(args.manifest))  # Fail now, not after NeMo has loaded.
    device = chosen_device(args.device)

    import_nemo_quietly()
    from nemo_ext.cli.bench.job.measure import Setting
    from nemo_ext.cli.bench.job.suite import run_suite

    setting = Setting(args.layers, args.width, args.batch_size, args.rounds, device)
    run_suite(list(args.jobs), setting, args.manifest, args.json)
