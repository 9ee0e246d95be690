"""The HTML report: one file, drawn from the same results and views as the terminal."""
