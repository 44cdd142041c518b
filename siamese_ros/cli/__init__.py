"""The `siamese-ros` command, with one module per subcommand."""
