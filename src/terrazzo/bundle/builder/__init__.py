"""`terrazzo build`: from a recipe to a bundle's binaries, Python package and C header."""
