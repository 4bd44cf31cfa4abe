"""One module per command. Each has `run(arguments)`, which returns the command's JSON."""
