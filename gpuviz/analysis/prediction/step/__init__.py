"""What the whole step is, even where a request in it was refused."""
