"""Fine-tune a NeMo ASR model on your own manifests, keeping its tokenizer.

    NEMO_EXT=1 python examples/asr/finetune.py base.nemo train.json dev.json tuned.nemo

This is a plain NeMo script, and runs without nemo_ext too. With the variable set, a table in the log shows what the
switch turned on. Either way, `tuned.nemo` opens without nemo_ext.
"""

import argparse

import lightning.pytorch as pl
from nemo.collections.asr.models import ASRModel
from omegaconf import OmegaConf


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("model", "train_manifest", "dev_manifest", "output"):
        parser.add_argument(name)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--precision", default="32-true", help="such as bf16-mixed, on a GPU")
    args = parser.parse_args()

    pl.seed_everything(0, workers=True)
    trainer = pl.Trainer(max_epochs=args.epochs, precision=args.precision, logger=False, enable_checkpointing=False)
    model = ASRModel.restore_from(args.model, map_location="cpu", trainer=trainer).train()

    loader = {"sample_rate": model.cfg.sample_rate, "batch_size": args.batch_size, "num_workers": args.workers}
    train = {"manifest_filepath": args.train_manifest, "shuffle": True, "max_duration": 20}
    model.setup_training_data(OmegaConf.create(loader | train))
    model.setup_validation_data(OmegaConf.create(loader | {"manifest_filepath": args.dev_manifest, "shuffle": False}))
    schedule = {"name": "CosineAnnealing", "warmup_ratio": 0.1}
    model.cfg.optim = {"name": "adamw", "lr": args.lr, "weight_decay": 1e-3, "sched": schedule}

    trainer.fit(model)
    model.save_to(args.output)
    trainer.print(f"Saved {args.output}, with a WER of {trainer.callback_metrics['val_wer']:.1%} on the dev set.")


if __name__ == "__main__":
    main()
