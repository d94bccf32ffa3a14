from terrazzo.runtime.streams.cpu import copy_slots as copy_slots  # TEMPORARY: the whole module
from terrazzo.runtime.streams.dispatch import copy as copy
