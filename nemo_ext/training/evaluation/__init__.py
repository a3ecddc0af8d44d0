"""`ExactEvaluation`: the callback, the sharding of its loaders, and the check that their data is whole."""
