"""Train LoRA on the attention of a model's encoder, and save the model with it merged, so that it opens without peft.

NEMO_EXT=1 python examples/asr/lora.py base.nemo train.json tuned.nemo
"""

import argparse

import lightning.pytorch as pl
import torch
from nemo.collections.asr.models import ASRModel
from omegaconf import OmegaConf
from peft import LoraConfig, LoraModel

parser = argparse.ArgumentParser(description=__doc__)
for name in ("model", "manifest", "output"):
    parser.add_argument(name)
parser.add_argument("--steps", type=int, default=1000)
parser.add_argument("--batch-size", type=int, default=8)
args = parser.parse_args()

trainer = pl.Trainer(devices=1, max_steps=args.steps, limit_val_batches=0, logger=False, enable_checkpointing=False)
model = ASRModel.restore_from(args.model, trainer=trainer).requires_grad_(False).train()
# On a small set of short utterances, SpecAugment and moving batch-norm statistics made the model worse.
model.spec_augmentation = None
for module in model.modules():
    if isinstance(module, torch.nn.BatchNorm1d):
        module.eval()
attention = ["linear_q", "linear_k", "linear_v", "linear_out"]
lora = LoraModel(model.encoder, LoraConfig(r=16, lora_alpha=32, target_modules=attention), "default")

speech = {"manifest_filepath": args.manifest, "sample_rate": model.cfg.sample_rate, "max_duration": 20}
model.setup_training_data(OmegaConf.create(speech | {"batch_size": args.batch_size, "shuffle": True}))
model.setup_optimization({"name": "adamw", "lr": 3e-4, "weight_decay": 0.0})
trainer.fit(model)

lora.merge_and_unload()
model.save_to(args.output)
