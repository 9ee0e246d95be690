"""The command line: thin commands, views of results, and renderers."""
