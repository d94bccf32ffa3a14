from terrazzo.host.runtime import default_float_mode as default_float_mode  # TEMPORARY: the whole module
