"""A whole model beside stock transformers: decode, prefill, and the error of its logits."""

import terrazzo.integrations.transformers  # noqa: F401  (it says which extra is missing)
