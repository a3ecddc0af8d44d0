"""The callbacks for bucketing, evaluation and prefetching, and what they need from Lightning and from each model."""
