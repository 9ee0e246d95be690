"""rocprofv3: its database, its JSON and its sets of CSV files."""
