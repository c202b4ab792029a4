"""What a viewer has chosen, and the scene that is worked out from it. Nothing here draws."""
