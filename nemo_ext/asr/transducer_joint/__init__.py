"""A transducer's joint that computes its own loss."""

import re
import sys
from typing import Any, Self

import torch
from nemo.collections.asr.modules import RNNTJoint
from torch import Tensor

from nemo_ext.asr.transducer_joint.loss import Batch, draw_ignores_durations, loss_settings, row_losses
from nemo_ext.asr.transducer_joint.second_derivative import with_stocks_second_derivative
from nemo_ext.checks import check_names, check_share
from nemo_ext.errors import InputError
from nemo_ext.ops.transducer.settings import LossSettings
from nemo_ext.replacements import Options
from nemo_ext.switch.callers import caller_of
from nemo_ext.switch.checks import joint as joint_checks
from nemo_ext.switch.guard import Swappable, argument_names, newer_arguments
from nemo_ext.switch.tdt_loss import restore_tdt_loss
from nemo_ext.switch.timing.calls import record
from nemo_ext.switch.watch import has_hooks

_DEFAULT_TOLERANCE = 1e-7
_STEP = re.compile(r"nemo\.collections\.asr\.models\.\S+ \w+_(step|pass)")

Rates = tuple[Tensor | None, Tensor | None, Tensor | None]


class FusedTransducerJoint(Swappable, RNNTJoint):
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

    checks = joint_checks
    OWN_ATTRIBUTES = ("backend", "gradient_tolerance", "_was_stocks")
    gradient_tolerance = _DEFAULT_TOLERANCE
    _was_stocks = False
    _unknown_arguments: tuple[str, ...] = ()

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
        **newer: Any,
    ) -> None:
        check_names("FusedTransducerJoint", newer, argument_names(RNNTJoint) + argument_names(FusedTransducerJoint))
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
            **newer,
        )
        self.set_options({"backend": backend, "gradient_tolerance": gradient_tolerance})
        self._unknown_arguments = tuple(newer_arguments(RNNTJoint.__init__, newer))

    @classmethod
    def check_options(cls, options: Options) -> None:
        super().check_options(options)
        check_share("gradient_tolerance", options.get("gradient_tolerance", 0), ", such as 1.0e-7")

    @classmethod
    def take_over(cls, module: Any) -> Self:
        module._was_stocks = True
        return super().take_over(module)

    @property
    def fuse_loss_wer(self) -> bool:
        """True for NeMo's own steps whenever our code can run, because they pass the transcripts only then.

        Any other caller may need the logits, so a joint that was swapped in gives it stock's value.
        """
        if torch.compiler.is_compiling():
            return bool(self._fuse_loss_wer) or not self._was_stocks
        frame = sys._getframe(1)
        if not _STEP.fullmatch(f"{frame.f_globals.get('__name__')} {frame.f_code.co_name}"):
            return bool(self._fuse_loss_wer) or not self._was_stocks
        model: Any = caller_of(frame)
        restore_tdt_loss(model)
        if self._fuse_loss_wer:
            return True
        self.guard.notes["called by a step"] = True
        if self._was_stocks and (has_hooks(self) or "forward" in vars(self) or self._compiled_call_impl):
            return not self.report("it is hooked, wrapped or compiled, by code that expects logits")
        if self._fallback_reason(next(self.parameters(), torch.empty(0)), model.loss):
            return False
        self.guard.notes["loss and wer"] = model.loss, model.wer
        return True

    def loss_in(self, model: Any) -> Any:
        """The loss that stock's step would call."""
        return self.loss if self._fuse_loss_wer else getattr(model, "loss", None)

    def loss_settings(self, loss: Any, device: torch.device) -> LossSettings:
        return loss_settings(self, loss, device, self.gradient_tolerance)

    @staticmethod
    def row_losses(joint: RNNTJoint, inputs: dict[str, Tensor], settings: LossSettings, backend: str) -> Tensor:
        return row_losses(joint, Batch(**inputs), settings, backend)

    def set_loss(self, loss: torch.nn.Module | None) -> None:
        if self.is_switched:
            super().set_loss(loss)
        self._loss = loss

    def set_wer(self, wer: torch.nn.Module | None) -> None:
        if self.is_switched:
            super().set_wer(wer)
        self._wer = wer

    def set_fuse_loss_wer(self, fuse_loss_wer: bool, loss: Any = None, metric: Any = None) -> None:
        """Stock forgets its loss and metric here. A joint that always reads as fused needs them either way."""
        if not self._was_stocks:
            loss, metric = self.loss if loss is None else loss, self.wer if metric is None else metric
        super().set_fuse_loss_wer(fuse_loss_wer, loss, metric)

    def forward(
        self,
        encoder_outputs: Tensor,
        decoder_outputs: Tensor | None,
        encoder_lengths: Tensor | None = None,
        transcripts: Tensor | None = None,
        transcript_lengths: Tensor | None = None,
        compute_wer: bool = False,
        keep_hypotheses: bool = False,
        **newer: Any,
    ) -> Any:
        """The loss, WER, errors and words, as stock's fused step returns them; without transcripts, the logits."""
        lengths: Any = encoder_lengths, transcripts, transcript_lengths
        batch = Batch(encoder_outputs, decoder_outputs, *lengths)
        has_transcripts = all(each is not None for each in lengths)
        if self.is_switched:
            is_fused = self._fuse_loss_wer and self._fused_batch_size and self.loss is not None and self.wer is not None
            has_loss = is_fused or "loss and wer" in self.guard.notes
            if not (has_transcripts and has_loss) or (is_fused and self.compiles_as_stock()):
                if self.training and not has_transcripts and "called by a step" not in self.guard.notes:
                    self.report("the script asks it for the logits")
                return self._stock_step(batch, compute_wer, keep_hypotheses, **newer)
        elif transcripts is None:
            return self._logits(encoder_outputs, decoder_outputs)
        elif not has_transcripts:
            raise InputError("for a loss or WER, the joint needs transcripts, encoder_lengths and transcript_lengths.")
        return self._step(batch, compute_wer, keep_hypotheses, newer)

    @torch.compiler.disable
    def _step(self, batch: Batch, compute_wer: bool, keep_hypotheses: bool, newer: Options) -> Any:
        criterion, wer = self.guard.notes.pop("loss and wer", (self.loss, self.wer))
        if criterion is None or (compute_wer and wer is None):
            raise InputError("the joint was given transcripts before its loss and WER; call set_loss and set_wer.")
        wants_loss = batch.decoder_outputs is not None
        reason = self._fallback_reason(batch.encoder_outputs, criterion, newer) if wants_loss else None
        if self._sub_batch_size and (reason or not wants_loss):
            return self._stock_step(batch, compute_wer, keep_hypotheses, **newer)
        compute_loss = self._stock_loss if reason else self._fused_loss
        loss = compute_loss(batch, criterion) if wants_loss else None
        self.hypotheses: list[Any] | None = [] if keep_hypotheses else None
        return loss, *(self._error_rates(batch, wer, keep_hypotheses) if compute_wer else (None, None, None))

    def _fallback_reason(self, example: Tensor, criterion: Any, newer: Options | None = None) -> str | None:
        if unknown := [*self._unknown_arguments, *newer_arguments(RNNTJoint.forward, newer or {})]:
            return self.report(f"it does not know this NeMo's {', '.join(unknown)}")
        if self.is_adapter_available() and self.get_enabled_adapters():
            return self.report("the joint has adapters")
        return self.fallback_reason(example, criterion)

    @property
    def _sub_batch_size(self) -> int | None:
        """The rows in each of stock's sub-batches, or None if stock would not split the batch."""
        return self.fused_batch_size if self._fuse_loss_wer else None

    def _logits(self, encoder_outputs: Tensor, decoder_outputs: Tensor | None) -> Tensor:
        if decoder_outputs is None:
            raise InputError("the joint needs decoder_outputs for logits, or transcripts for WER alone.")
        return self.joint(encoder_outputs.transpose(1, 2), decoder_outputs.transpose(1, 2))

    def _fused_loss(self, batch: Batch, criterion: Any) -> Tensor:
        record(self, batch._asdict(), loss=criterion)
        settings = self.loss_settings(criterion, batch.encoder_outputs.device)
        if self.num_extra_outputs and not settings.durations:
            self.guard.log_once("this joint has duration outputs, which the loss that the script set does not train.")
        rows = len(batch.transcripts)
        size = self._sub_batch_size or rows
        draws = [draw_ignores_durations(criterion) for _ in range(0, rows, size)]
        by_row = [draws[row // size] for row in range(rows)]
        losses = row_losses(
            self, batch, settings, self.backend, sub_batch_size=self._sub_batch_size, ignores_durations=by_row
        )

        def stock_loss(encoded: Tensor, decoded: Tensor) -> Tensor:
            self.guard.refusal = self.report("the script takes a second derivative")
            return self._stock_loss(batch._replace(encoder_outputs=encoded, decoder_outputs=decoded), criterion)

        loss = criterion.reduce(losses, batch.transcript_lengths)
        return with_stocks_second_derivative(loss, stock_loss, batch[:2], self.parameters())

    def _stock_loss(self, batch: Batch, criterion: Any) -> Tensor:
        return criterion(
            log_probs=self._logits(batch.encoder_outputs, batch.decoder_outputs),
            targets=batch.transcripts,
            input_lengths=batch.encoder_lengths,
            target_lengths=batch.transcript_lengths,
        )

    def _stock_step(self, batch: Batch, compute_wer: bool, keep_hypotheses: bool, **others: Any) -> Any:
        if keep_hypotheses:  # NeMo 2.7 does not have the argument
            others["keep_hypotheses"] = True
        return self.stock_forward(**batch._asdict(), compute_wer=compute_wer, **others)

    def _error_rates(self, batch: Batch, wer: Any, keep_hypotheses: bool) -> Rates:
        """As stock logs them: the mean over its sub-batches, or the whole batch's if it has none."""
        if self._sub_batch_size:
            return self._stock_step(batch._replace(decoder_outputs=None), True, keep_hypotheses)[1:]
        wer.update(
            predictions=batch.encoder_outputs,
            predictions_lengths=batch.encoder_lengths,
            targets=batch.transcripts,
            targets_lengths=batch.transcript_lengths,
        )
        if keep_hypotheses:
            self.hypotheses = wer.get_hypotheses()
        rates = wer.compute()
        wer.reset()
        return rates
