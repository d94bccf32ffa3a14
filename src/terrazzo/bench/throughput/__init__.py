"""Whole models through the engine, beside llama.cpp and ik_llama.cpp."""
