"""The inference engine: scheduler, paged KV cache, runner and sampler, and the HTTP server over them."""
