"""Reads AMD code objects, and decodes their instructions."""
