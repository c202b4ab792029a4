"""The screen. Python lays it out and supplies each panel with a frame of data, which widgets/panels then draws."""
