"""Finding or making the speech for `nemo-ext demo asr`."""

import tempfile
from pathlib import Path

from nemo_ext.errors import InputError
from nemo_ext.files import check_output
from nemo_ext.quiet_nemo import import_nemo_quietly


def demonstrate(manifest: Path | None, count: int, epochs: int | None, output: Path | None, plot: Path | None) -> None:
    from nemo_ext.cli.plots import check_picture_path
    from nemo_ext.cli.toys.synthetic_speech import write_corpus
    from nemo_ext.training.manifests.manifest import read_manifest, sample_of

    inputs = [manifest, *(utterance.audio for utterance in read_manifest(manifest))] if manifest else []
    if plot:
        check_picture_path(plot, keeping=inputs)
    if output:
        check_output(output, keeping=inputs)
    with tempfile.TemporaryDirectory() as folder:
        if manifest is None:
            print(f"Synthesising {count} utterances of spoken digits.", flush=True)
        manifest = manifest or write_corpus(Path(folder, "digits.json"), count)
        utterances = sample_of(read_manifest(manifest, need_text=True), count)
        if len(utterances) < 2 or not any(utterance.text.strip() for utterance in utterances):
            raise InputError("the demo needs at least two utterances with text: one to train on and one to hold out.")

        import_nemo_quietly()
        from nemo_ext.cli.demo.asr.training import train_and_transcribe

        train_and_transcribe(utterances, Path(folder), epochs, output, plot)
