"""An agent on another server, which speaks A2A 1.0."""
