"""TEMPORARY"""

# TEMPORARY
from terrazzo.host.abi import DEVICE_FAILED as DEVICE_FAILED  # TEMPORARY
from terrazzo.host.abi import ENTRY_SYMBOL as ENTRY_SYMBOL  # TEMPORARY
from terrazzo.host.abi import MESSAGE_BYTES as MESSAGE_BYTES  # TEMPORARY: the re-export
from terrazzo.host.abi import Context as Context  # TEMPORARY: the re-export
