"""`tiller doctor --train`: proves training on the device at hand."""
