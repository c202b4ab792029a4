"""The typed rows of a recording's notes, and the tables that gather them."""
