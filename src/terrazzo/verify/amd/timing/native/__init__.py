"""The two loops of an estimate, written in Terrazzo's own language: the tracer and the pipeline."""
