"""Software pipelining: of the feeds of a `tz.Pipeline`, and of the loads in a plain kernel's loops."""
