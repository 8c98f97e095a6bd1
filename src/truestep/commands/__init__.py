"""The `truestep` command, one module for each subcommand."""
