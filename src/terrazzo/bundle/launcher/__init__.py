"""Code that runs inside a bundle, where there is only PyTorch. `slicing` copies what a bundle needs of it."""
