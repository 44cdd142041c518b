"""Node runtime: start-up, shutdown, parameters, diagnostics and DDS configuration."""
