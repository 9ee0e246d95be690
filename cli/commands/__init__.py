"""One module per group of commands. Each imports its analysis only when it runs."""
