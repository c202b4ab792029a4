"""Readers and writers of other tools' files. What is read becomes an ordinary recording, in a temporary file."""
