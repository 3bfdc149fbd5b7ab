"""Where durable runs are stored. It knows nothing of nodes or steps."""
