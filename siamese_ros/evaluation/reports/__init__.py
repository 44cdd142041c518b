"""The output files of the commands: HTML reports, tables and trajectories."""
