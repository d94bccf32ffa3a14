# TEMPORARY
from terrazzo.host.devices import Device, Vendor, common_device

Place, common_place = Device, common_device
__all__ = ["Place", "Vendor", "common_place"]
