"""Options from the command line and from TOML files, checked with messages that say what to write instead."""
