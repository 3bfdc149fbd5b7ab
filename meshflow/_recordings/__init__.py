"""A run outside its journal: its file, its steps, and replaying or forking it."""
