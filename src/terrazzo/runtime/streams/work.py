# TEMPORARY: the whole module
from terrazzo.runtime.streams.cpu import python_work as python_work
from terrazzo.runtime.streams.cpu import run_here as run_here
from terrazzo.runtime.streams.queues import Record as Record
from terrazzo.runtime.streams.queues import Run as Run
from terrazzo.runtime.streams.queues import Step as Step
from terrazzo.runtime.streams.queues import Work as Work
