"""The folder that `run` puts on `PYTHONPATH`. Any module in it would shadow the user's of that name."""
