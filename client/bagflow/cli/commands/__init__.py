"""The subcommands. Each parses its options, calls the public API and prints."""
