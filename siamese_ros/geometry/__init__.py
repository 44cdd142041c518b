"""Camera models, rigid transforms and multi-view solvers."""
