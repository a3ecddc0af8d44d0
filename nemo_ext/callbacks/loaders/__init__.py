"""What the callbacks that change loaders share."""
