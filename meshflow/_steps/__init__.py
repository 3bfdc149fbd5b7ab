"""The two things that an agent does: calling a model and calling a tool."""
