"""`terrazzo bench --tensorflow`. It runs alone, since Triton cannot be imported after TensorFlow."""
