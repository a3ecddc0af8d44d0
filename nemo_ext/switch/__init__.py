"""The switch: choosing features, swapping our classes into a model in place, and keeping them true to stock."""
