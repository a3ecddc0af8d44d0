"""The parts of `ExactEvaluation`."""
