"""`terrazzo compile`: one kernel or operator, compiled for one GPU."""
