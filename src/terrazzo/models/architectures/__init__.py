"""One file for each architecture. `registry` says which `model_type` each one serves."""
