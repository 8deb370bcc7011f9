"""From records to binidx, for `prepare` and for training's token cache."""
