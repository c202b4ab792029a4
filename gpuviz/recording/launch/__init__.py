"""`gpuviz run`: starts a script or any command under a recording."""
