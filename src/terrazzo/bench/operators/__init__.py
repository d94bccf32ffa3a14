"""The default suite: each operator on the CPU, beside its installed peers and the machine's roofline."""
