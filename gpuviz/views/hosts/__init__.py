"""The places where the screen is shown: a notebook, a dashboard, a user's own app, a page and a still picture."""
