"""Language models over flat batches of tokens, on Terrazzo's operators alone.

An architecture is written once, and both `tz.Engine` and `tz.load_model` run it. It reads a `Config` and
`Weights`, says which caches it needs, and maps a `Batch` to logits. Nothing here imports torch.
"""
