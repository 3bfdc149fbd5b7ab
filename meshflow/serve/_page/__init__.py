"""The page at `/`, and its route."""
