"""Training of the matching network, in the paper's configuration and the shipped one."""
