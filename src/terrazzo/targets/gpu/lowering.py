"""TEMPORARY"""


# TEMPORARY
def emit_kernel(kernel, target, symbol=None):
    return target.backend.render(kernel, target, symbol)
