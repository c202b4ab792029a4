"""Reads and writes other tools' files. A file that is read becomes an ordinary recording, in a temporary file."""
