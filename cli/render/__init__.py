"""Turn documents and results into text: terminal, Markdown, JSON, CSV."""
