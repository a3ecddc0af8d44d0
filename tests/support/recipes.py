"""The distinct preprocessor and SpecAugment settings in NeMo's example recipes."""

ASR = {"sample_rate": 16000, "window_size": 0.025, "features": 80, "n_fft": 512, "pad_to": 0}


def _asr(**changes):
    return {**ASR, "normalize": "per_feature", "window_stride": 0.01, "window": "hann", "dither": 1e-5, **changes}


def _tts(n_fft, **changes):
    return {
        "sample_rate": 22050 * n_fft // 1024,
        "features": 80,
        "n_fft": n_fft,
        "window_size": False,
        "window_stride": False,
        "n_window_size": n_fft,
        "n_window_stride": n_fft // 4,
        "pad_to": 1,
        "normalize": None,
        "preemph": None,
        "dither": 0.0,
        "log_zero_guard_value": 1e-5,
        "mag_power": 1.0,
        **changes,
    }


PREPROCESSORS = {
    "conformer-transducer": _asr(),
    "carnelinet": _asr(pad_to=16, stft_conv=False),
    "conformer-ctc": _asr(log=True, pad_value=0.0),
    "streaming-conformer": _asr(normalize="NA"),
    "citrinet": _asr(window_size=0.02, features=64, pad_to=16),
    "titanet": _asr(pad_to=16),
    "conformer-ssl": _asr(pad_to=16, log=True, pad_value=0.0),
    "nest": _asr(pad_to=16, stft_conv=False, frame_splicing=1),
    "quartznet": _asr(window_size=0.02, features=64, pad_to=16, stft_conv=False),
    "contextnet": _asr(window_size=0.02, pad_to=16),
    "fastconformer-tdt": _asr(features=128),
    "marblenet": _asr(normalize="None", pad_to=2, stft_conv=False),
    "canary": _asr(features=128, log=True, pad_value=0.0),
    "sortformer": _asr(features=128, normalize="NA", pad_to=16),
    "fastpitch-de-44k": _tts(2048),
    "fastpitch-de-22k": _tts(1024),
    "aligner": _tts(1024, highfreq=8000, pad_value=-11.52, log_zero_guard_type="clamp"),
    "fastpitch-adapter": _tts(2048, highfreq=8000),
    "fastpitch-ipa": _tts(1024, highfreq=8000),
    "fastpitch-22k": _tts(1024, log_zero_guard_value=1.0, mel_norm=None),
    "fastpitch-44k": _tts(2048, log_zero_guard_value=1.0, mel_norm=None),
    "ssl-tts": _asr(
        sample_rate=22050,
        window_size=None,
        window_stride=None,
        n_window_size=1024,
        n_window_stride=256,
        n_fft=1024,
        pad_to=16,
    ),
}


def _spans(freq_masks, freq_width, time_masks, time_width):
    return {"freq_masks": freq_masks, "freq_width": freq_width, "time_masks": time_masks, "time_width": time_width}


def _cutout(rect_masks, rect_freq, rect_time):
    return {"rect_masks": rect_masks, "rect_freq": rect_freq, "rect_time": rect_time}


SPEC_AUGMENTS = {
    "conformer": _spans(2, 27, 10, 0.05),
    "adapters": _spans(0, 27, 0, 0.05),
    "citrinet": _cutout(5, 50, 120),
    "titanet": _spans(3, 4, 5, 0.03),
    "marblenet": _spans(2, 15, 2, 25) | _cutout(5, 15, 25),
    "carnelinet": _spans(2, 27, 2, 0.05),
    "nest": _spans(3, 4, 5, 0.05),
    "wav2vec": _spans(4, 27, 10, 0.05) | {"mask_value": 0.0},
    "contextnet": _spans(2, 27, 5, 0.05),
    "quartznet-ru": _cutout(2, 50, 120),
}
