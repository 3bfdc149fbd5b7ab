"""The kinds of node, and the ways to start a run of one."""
