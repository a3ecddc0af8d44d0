import json

import pytest
import torch
from nemo.collections.asr.models import ASRModel
from nemo.collections.asr.modules import ConformerEncoder
from nemo.core.classes.common import typecheck

from nemo_ext import PackedConformerEncoder
from nemo_ext.cli.main import main
from tests.asr.encoder.pairs import assert_same, features_for, packed_copy, step, stock_encoder, valid_part
from tests.support.logs import nemo_log
from tests.support.tiny_asr import INTER_CTC, WIDTH, build_model, data, make_trainer

TARGETS = {
    "stock": "nemo.collections.asr.modules.ConformerEncoder",
    "ours": "nemo.collections.ext.PackedConformerEncoder",
}
ENCODER = {"n_layers": 2, "subsampling": "dw_striding", "subsampling_factor": 4, "conv_norm_type": "batch_norm"}


def model_with(kind, trainer=None, encoder=None, **options):
    return build_model("ctc", trainer, encoder={"_target_": TARGETS[kind], **ENCODER, **(encoder or {})}, **options)


@pytest.mark.slow
def test_a_checkpoint_resumes_under_the_other_class_with_its_optimizer(corpus, tmp_path):
    # Adam would blow rounding up to a full step in the gradients that are zero.
    options = {"train_ds": data(corpus, 8), "optim": {"name": "sgd", "lr": 1e-3, "momentum": 0.9}, **INTER_CTC}

    def fit(kind, epochs, resume=None):
        trainer = make_trainer(max_epochs=epochs)
        trainer.fit(model := model_with(kind, trainer, **options), ckpt_path=resume)
        trainer.save_checkpoint(path := tmp_path / f"{kind}-{epochs}.ckpt")
        return path, model.state_dict()

    _, expected = fit("stock", 2)
    for first, second in (("stock", "ours"), ("ours", "stock")):
        assert_same(fit(second, 2, resume=fit(first, 1)[0])[1], expected, tolerance=1e-4)


def test_transcribe_gives_stocks_text(corpus):
    audio = [str(corpus.parent / json.loads(line)["audio_filepath"]) for line in corpus.read_text().splitlines()[:4]]
    ours, stock = ([each.text for each in model_with(kind).transcribe(audio, verbose=False)] for kind in TARGETS)
    assert ours == stock and any(stock)


def test_a_saved_model_restores_as_ours_and_converts_to_stock(tmp_path):
    model_with("ours", encoder={"recompute": True}).save_to(str(tmp_path / "ours.nemo"))
    restored = ASRModel.restore_from(str(tmp_path / "ours.nemo"))
    assert type(restored.encoder) is PackedConformerEncoder and restored.encoder.recompute
    main(["convert", str(tmp_path / "ours.nemo"), str(tmp_path / "stock.nemo"), "--to", "stock"])
    converted = ASRModel.restore_from(str(tmp_path / "stock.nemo"))
    assert type(converted.encoder) is ConformerEncoder
    assert_same(converted.state_dict(), restored.state_dict(), tolerance=0)


def test_changing_the_attention_model_keeps_the_packed_path():
    sizes = {"dropout_emb": 0.0, "d_model": WIDTH}
    models = [model_with(kind, encoder=sizes).eval() for kind in ("ours", "stock")]
    batch = features_for(models[0].encoder, [90, 31])
    for attention, context in (("rel_pos", [4, 2]), ("rel_pos_local_attn", [4, 4]), ("abs_pos", [-1, -1])):
        outputs = []
        with nemo_log() as lines:
            for model in models:
                model.change_attention_model(attention, context)
                outputs.append(valid_part(*model.eval().encoder(audio_signal=batch[0], length=batch[1])))
        assert_same(*outputs, tolerance=1e-4)
        assert not any("runs stock's code" in line for line in lines)


def test_an_adapter_can_be_added_and_runs_packed():
    model = model_with("ours")
    model.replace_adapter_compatible_modules()
    target = "nemo.collections.common.parts.adapter_modules.LinearAdapter"
    model.add_adapter("encoder:extra", {"_target_": target, "in_features": WIDTH, "dim": 4})
    with nemo_log() as lines:
        gradients = step(model.encoder, *features_for(model.encoder, [50, 9]))
    assert not any("stock's code" in line for line in lines)
    assert any("adapter" in name and gradient.any() for name, gradient in gradients.items())


def test_streaming_with_a_cache_gives_the_packed_offline_output():
    context = {"att_context_size": [6, 1], "att_context_style": "chunked_limited", "conv_context_size": "causal"}
    ours = packed_copy(stock_encoder(causal_downsampling=True, **context)).eval()
    config, (channel, time, cached) = ours.streaming_cfg, ours.get_initial_cache_state(dtype=torch.float64)
    features, lengths = features_for(ours, [config.chunk_size[0] + 4 * config.chunk_size[1]])
    offline, chunks, start = ours(audio_signal=features, length=lengths)[0], [], 0
    with nemo_log() as lines:
        while start < features.shape[2]:
            later = int(start > 0)
            end = start + config.chunk_size[later]
            chunk = features[:, :, start - config.pre_encode_cache_size[later] : end]
            encoded, _, channel, time, cached = ours.cache_aware_stream_step(
                processed_signal=chunk,
                processed_signal_length=torch.tensor([chunk.shape[2]]),
                cache_last_channel=channel,
                cache_last_time=time,
                cache_last_channel_len=cached,
                keep_all_outputs=False,
                drop_extra_pre_encoded=config.drop_extra_pre_encoded * later,
            )
            chunks, start = [*chunks, encoded], end
    assert_same(torch.cat(chunks, 2), offline)
    assert len(lines) == 1 and "streaming cache" in lines[0]


@pytest.mark.slow
def test_the_onnx_export_of_a_model_matches_the_packed_path(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model = model_with("ours").eval()
    with nemo_log() as lines:
        model.export(str(tmp_path / "model.onnx"))
    assert sum("runs stock's code" in line for line in lines) == 1
    features, lengths = features_for(model.encoder, [90, 31])
    session = onnxruntime.InferenceSession(str(tmp_path / "model.onnx"))
    (exported,) = session.run(None, {"audio_signal": features.numpy(), "length": lengths.numpy()})
    packed, frames, _ = model.eval()(processed_signal=features, processed_signal_length=lengths)
    assert_same(valid_part(torch.from_numpy(exported).mT, frames), valid_part(packed.mT, frames), tolerance=1e-4)


@pytest.mark.slow
def test_torch_compile_leaves_it_eager_and_right():
    stock = stock_encoder()
    ours, batch = packed_copy(stock), features_for(stock, [50, 9])
    ours.compile(backend="eager")
    with typecheck.disable_checks():
        assert_same(step(ours, *batch), step(stock, *batch))
    assert not ours(audio_signal=batch[0], length=batch[1])[0][1, :, 3:].any()
