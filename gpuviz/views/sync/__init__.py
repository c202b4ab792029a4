"""How frames reach a notebook's browser, and how the browser's events come back."""
