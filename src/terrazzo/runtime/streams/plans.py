from terrazzo.runtime.streams.queues import spans_streams as spans_streams  # TEMPORARY: the whole module
