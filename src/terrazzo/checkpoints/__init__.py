"""Reading and writing Hugging Face checkpoints, with NumPy alone.

Nothing here is public: use `terrazzo.load_model` and `terrazzo quantize`.
"""

__all__: list[str] = []
