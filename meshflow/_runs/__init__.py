"""The run service. It starts, supervises and follows served runs, and knows nothing of HTTP."""
