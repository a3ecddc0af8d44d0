"""What the commands do: profile, preview, stats, doctor and the demos."""
