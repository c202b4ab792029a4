"""The Arrow tables that a session returns."""
