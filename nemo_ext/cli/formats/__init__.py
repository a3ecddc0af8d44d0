"""Reading what the commands are given: recipes, `.nemo` archives, and the datasets that they name."""
