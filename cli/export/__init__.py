"""Hand traces' rows to other tools: as files, or to DuckDB."""
