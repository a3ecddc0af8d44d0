"""Train the EasyMagpieTTS class that `model.target` names.

nemo-ext demo tts --output toy
python examples/tts/train.py --config-name=tiny assets=toy
"""

import lightning.pytorch as pl
import torch.multiprocessing
from hydra.utils import get_class
from nemo.core.config import hydra_runner
from nemo.utils.exp_manager import exp_manager
from omegaconf import DictConfig

from nemo_ext.tts.codec_record import refuse_loaders_of_another_codec
from nemo_ext.tts.stock import use_float32_decoder, warn_of_nemos_reader


@hydra_runner(config_path="../../conf/tts", config_name="easy_magpietts")
def main(cfg: DictConfig) -> None:
    torch.multiprocessing.set_start_method("spawn", force=True)  # A forked loader worker cannot use CUDA.
    trainer = pl.Trainer(**cfg.trainer)
    exp_manager(trainer, cfg.get("exp_manager"))
    model = get_class(cfg.model.target)(cfg=cfg.model, trainer=trainer)
    # Our subclass needs none of these three; stock's class does.
    use_float32_decoder(model)
    refuse_loaders_of_another_codec(model)
    warn_of_nemos_reader(model)
    model.maybe_init_from_pretrained_checkpoint(cfg)
    trainer.fit(model)


if __name__ == "__main__":
    main()
