"""The device's kernels. The glue has checked their shapes and indices."""
