"""Plug-ins for other packages. Each file imports its own package, so none of them is a dependency of gpuviz."""
