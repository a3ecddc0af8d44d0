"""The switch: choosing features, swapping our classes into a model in place, and checking them against stock."""
