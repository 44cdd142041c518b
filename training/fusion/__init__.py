"""Training of the fusion network, in the paper's configuration and the shipped one."""
