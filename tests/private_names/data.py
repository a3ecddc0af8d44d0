"""Private names that the loader callbacks use."""

NAMES = [
    ("lightning.pytorch", "Trainer._active_loop"),
    ("lightning.pytorch", "Trainer._data_connector"),
    ("lightning.pytorch.loops.fit_loop", "_FitLoop._combined_loader"),
    ("lightning.pytorch.loops.fit_loop", "_FitLoop._data_fetcher"),
    ("lightning.pytorch.loops.evaluation_loop", "_EvaluationLoop._data_fetcher"),
    ("lightning.pytorch.trainer.connectors.data_connector", "_DataConnector._prepare_dataloader"),
    ("lightning.pytorch.loops.fit_loop", "_FitLoop._data_source"),
    ("lightning.pytorch.loops.evaluation_loop", "_EvaluationLoop._data_source"),
    ("lightning.pytorch.trainer.connectors.data_connector", "_DataLoaderSource.dataloader"),
    ("lightning.pytorch.trainer.connectors.data_connector", "_DataLoaderSource.is_defined"),
    ("nemo.collections.asr.losses.ctc", "CTCLoss._apply_reduction"),
    ("nemo.collections.common.losses.smoothed_cross_entropy", "SmoothedCrossEntropyLoss._per_token_reduction"),
    ("nemo.collections.common.losses.smoothed_cross_entropy", "SmoothedCrossEntropyLoss._predict_last_k"),
]
