"""Training and reading runs from a script or a notebook. `tiller` itself offers these names."""
