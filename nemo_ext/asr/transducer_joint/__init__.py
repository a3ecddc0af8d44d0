"""A transducer's joint that computes its own loss."""

import copy
import inspect
from typing import Any, Self

import torch
from nemo.collections.asr.modules import RNNTJoint
from nemo.utils import logging
from torch import Tensor

from nemo_ext.asr.replacing import ReplacesStock
from nemo_ext.asr.transducer_joint import comparison, stock_settings
from nemo_ext.asr.transducer_joint.row_losses import Batch, row_losses
from nemo_ext.checks import check_share, closest
from nemo_ext.errors import InputError
from nemo_ext.ops.backend import check_backend
from nemo_ext.replacements import Options

_OWN_OPTIONS = ("backend", "gradient_tolerance")
_DEFAULT_TOLERANCE = 1e-7

Rates = tuple[Tensor | None, Tensor | None, Tensor | None]


class FusedTransducerJoint(ReplacesStock, RNNTJoint):
    """`RNNTJoint` with the model's RNN-T or TDT loss built in. It skips padding, and keeps no logits for backward.

    It tells the model that `fuse_loss_wer` is on, which is how it gets the loss and the transcripts. The argument
    still decides what stock would do with it: whether WER is taken, and `omega` drawn, for each sub-batch.

    Args:
        backend: `auto`, `numba`, `triton` or `torch`.
        gradient_tolerance: the backward pass skips the least likely cells of each utterance, up to this share of its
            alignments and of its gradient. 0 skips none.

    Example:
        jointnet = {"encoder_hidden": 512, "pred_hidden": 640, "joint_hidden": 640, "activation": "relu"}
        joint = FusedTransducerJoint(jointnet, num_classes=1024)
    """

    def __init__(
        self,
        jointnet: dict[str, Any],
        num_classes: int,
        num_extra_outputs: int = 0,
        vocabulary: list[str] | None = None,
        log_softmax: bool | None = None,
        preserve_memory: bool = False,
        fuse_loss_wer: bool = False,
        fused_batch_size: int | None = None,
        experimental_fuse_loss_wer: Any = None,
        masking_prob: float = -1.0,
        *,
        backend: str = "auto",
        gradient_tolerance: float = _DEFAULT_TOLERANCE,
        **newer_arguments: Any,
    ) -> None:
        _check_names(newer_arguments, RNNTJoint.__init__, *_OWN_OPTIONS)
        super().__init__(
            jointnet=jointnet,
            num_classes=num_classes,
            num_extra_outputs=num_extra_outputs,
            vocabulary=vocabulary,
            log_softmax=log_softmax,
            preserve_memory=preserve_memory,
            fuse_loss_wer=fuse_loss_wer,
            fused_batch_size=fused_batch_size,
            experimental_fuse_loss_wer=experimental_fuse_loss_wer,
            masking_prob=masking_prob,
            **newer_arguments,
        )
        self._set_up(backend, gradient_tolerance, replaced=())

    def _set_up(self, backend: str, gradient_tolerance: float, replaced: tuple[RNNTJoint, ...]) -> None:
        check_share("gradient_tolerance", gradient_tolerance, ", such as 1.0e-7")
        self.backend, self.gradient_tolerance = check_backend(backend), gradient_tolerance
        # A model's decoding goes on using the joint that it was built with, whose layers are also ours.
        self._replaced = replaced
        self._said: set[str] = set()

    @classmethod
    def replacing(cls, module: RNNTJoint, options: Options) -> Self:
        """Stock's arguments are taken from `module` as it runs, and only ours from `options`."""
        _check_names(options, RNNTJoint.__init__, *_OWN_OPTIONS)
        new = cls.__new__(cls)
        for name, value in vars(module).items():
            new.__dict__[name] = copy.copy(value) if isinstance(value, dict | set) else value
        replaced = (module, *getattr(module, "_replaced", ()))
        new._set_up(options.get("backend", "auto"), options.get("gradient_tolerance", _DEFAULT_TOLERANCE), replaced)
        return new

    @classmethod
    def why_no_gain(cls, module: RNNTJoint, model: Any) -> str | None:
        if type(module) is not RNNTJoint and not isinstance(module, cls):
            return f"the joint is a {type(module).__name__}, not an RNNTJoint"
        return _why_stock_runs(module, getattr(model, "loss", None))

    def connect(self, model: Any) -> None:
        self.set_loss(model.loss)
        self.set_wer(model.wer)

    def check_against(self, stock: RNNTJoint) -> None:
        if self.loss is None:
            raise InputError("the joint has no loss to check; call connect(model) first.")
        if _why_stock_runs(self, self.loss) is None:
            settings = stock_settings.loss_settings(self, self.loss, self.enc.weight.device, tolerance=0.0)
            comparison.compare(self, stock, settings, self.backend)

    @property
    def fuse_loss_wer(self) -> bool:
        return True

    def set_loss(self, loss: torch.nn.Module | None) -> None:
        self._loss = loss

    def set_wer(self, wer: torch.nn.Module | None) -> None:
        self._wer = wer

    def set_fuse_loss_wer(self, fuse_loss_wer: bool, loss: Any = None, metric: Any = None) -> None:
        """Stock would forget its loss and metric here; we need them either way."""
        super().set_fuse_loss_wer(
            fuse_loss_wer, self.loss if loss is None else loss, self.wer if metric is None else metric
        )

    def train(self, mode: bool = True) -> Self:
        # Decoding restores its joint's mode when it is done, and with it that of the dropout layer we share.
        for joint in self._replaced:
            joint.training = mode
        return super().train(mode)

    def add_adapter(self, name: str, cfg: Any) -> None:
        super().add_adapter(name=name, cfg=cfg)
        for joint in self._replaced:
            joint.is_adapter_available = self.is_adapter_available
            joint.forward_enabled_adapters = self.forward_enabled_adapters

    def forward(
        self,
        encoder_outputs: Tensor,
        decoder_outputs: Tensor | None,
        encoder_lengths: Tensor | None = None,
        transcripts: Tensor | None = None,
        transcript_lengths: Tensor | None = None,
        compute_wer: bool = False,
        keep_hypotheses: bool = False,
        **newer_arguments: Any,
    ) -> Any:
        """The loss, WER, errors and words, as stock's fused step returns them; without transcripts, the logits."""
        if transcripts is None and not newer_arguments:
            return self._logits(encoder_outputs, decoder_outputs)
        if transcripts is None or encoder_lengths is None or transcript_lengths is None:
            raise InputError("for a loss or WER, the joint needs transcripts, encoder_lengths and transcript_lengths.")
        batch = Batch(encoder_outputs, decoder_outputs, encoder_lengths, transcripts, transcript_lengths)
        return self._step(batch, compute_wer, keep_hypotheses, newer_arguments)

    @torch.compiler.disable
    def _step(self, batch: Batch, compute_wer: bool, keep_hypotheses: bool, newer_arguments: Options) -> Any:
        _check_names(newer_arguments, RNNTJoint.forward)
        if self.loss is None or (compute_wer and self.wer is None):
            raise InputError("the joint was given transcripts before its loss and WER; call set_loss and set_wer.")
        wants_loss = batch.decoder_outputs is not None
        reason = _why_stock_runs(self, self.loss)
        if reason and wants_loss:
            self._say_once(f"FusedTransducerJoint runs stock's code, because {reason}.")
        if reason and self._sub_batch_size:
            return self._stock_step(batch, compute_wer, keep_hypotheses, **newer_arguments)
        compute_loss = self._stock_loss if reason else self._fused_loss
        loss = compute_loss(batch) if wants_loss else None
        self.hypotheses: list[Any] | None = [] if keep_hypotheses else None
        return loss, *(self._error_rates(batch, keep_hypotheses) if compute_wer else (None, None, None))

    @property
    def _sub_batch_size(self) -> int | None:
        """As stock would split the batch, if it would."""
        return self.fused_batch_size if self._fuse_loss_wer else None

    def _logits(self, encoder_outputs: Tensor, decoder_outputs: Tensor | None) -> Tensor:
        if decoder_outputs is None:
            raise InputError("the joint needs decoder_outputs for logits, or transcripts for WER alone.")
        return self.joint(encoder_outputs.transpose(1, 2), decoder_outputs.transpose(1, 2))

    def _fused_loss(self, batch: Batch) -> Tensor:
        settings = stock_settings.loss_settings(self, self.loss, batch.encoder_outputs.device, self.gradient_tolerance)
        if self.num_extra_outputs and not settings.durations:
            self._say_once(
                "This joint has duration outputs, but the model's loss is RNN-T's, as NeMo leaves it after a change of "
                "tokenizer. It trains as stock would; save and restore the model to get its TDT loss back."
            )
        rows = len(batch.transcripts)
        size = self._sub_batch_size or rows
        draws = [stock_settings.draw_ignores_durations(self.loss) for _ in range(0, rows, size)]
        plain = [draws[row // size] for row in range(rows)]
        losses = row_losses(
            self, batch, settings, self.backend, sub_batch_size=self._sub_batch_size, ignores_durations=plain
        )
        return self.loss.reduce(losses, batch.transcript_lengths)

    def _stock_loss(self, batch: Batch) -> Tensor:
        return self.loss(
            log_probs=self._logits(batch.encoder_outputs, batch.decoder_outputs),
            targets=batch.transcripts,
            input_lengths=batch.encoder_lengths,
            target_lengths=batch.transcript_lengths,
        )

    def _stock_step(self, batch: Batch, compute_wer: bool, keep_hypotheses: bool, **others: Any) -> Any:
        if keep_hypotheses:  # NeMo 2.7 does not have the argument
            others["keep_hypotheses"] = True
        return super().forward(**batch._asdict(), compute_wer=compute_wer, **others)

    def _error_rates(self, batch: Batch, keep_hypotheses: bool) -> Rates:
        """Stock's fused step logs the mean of its sub-batches' rates; without it, the model takes the whole batch's."""
        if self._sub_batch_size:
            return self._stock_step(batch._replace(decoder_outputs=None), True, keep_hypotheses)[1:]
        self.wer.update(
            predictions=batch.encoder_outputs,
            predictions_lengths=batch.encoder_lengths,
            targets=batch.transcripts,
            targets_lengths=batch.transcript_lengths,
        )
        if keep_hypotheses:
            self.hypotheses = self.wer.get_hypotheses()
        rates = self.wer.compute()
        self.wer.reset()
        return rates

    def _say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            logging.warning(message)


def _why_stock_runs(joint: RNNTJoint, loss: Any) -> str | None:
    for method in ("__init__", "forward"):
        stock, ours = (_argument_names(getattr(kind, method)) for kind in (RNNTJoint, FusedTransducerJoint))
        if unknown := sorted(stock - ours):
            return f"this NeMo's RNNTJoint takes {', '.join(unknown)}, which nemo_ext does not know"
    return stock_settings.why_unsupported(joint, loss)


def _argument_names(function: Any) -> set[str]:
    return set(inspect.signature(function).parameters) - {"self"}


def _check_names(options: Options, stock_method: Any, *own_names: str) -> None:
    known = _argument_names(stock_method) | set(own_names)
    for name in options.keys() - known:
        raise InputError(f"FusedTransducerJoint has no option {name!r}; did you mean {closest(name, known)!r}?")
