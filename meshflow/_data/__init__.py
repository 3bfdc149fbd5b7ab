"""Plain data: chunks, messages, results, usage and errors."""
