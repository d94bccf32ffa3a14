from terrazzo.host.cache import folder as folder  # TEMPORARY: the whole module
from terrazzo.host.cache import key_of as key_of
from terrazzo.host.cache import package_key as package_key
from terrazzo.host.cache import read as read
from terrazzo.host.cache import write as write
