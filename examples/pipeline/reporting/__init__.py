"""CSV records, checkpoint selection, Markdown tables and figures."""
