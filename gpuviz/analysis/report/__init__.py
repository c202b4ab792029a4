"""What a run's figures are handed out as: the report, its text, tables, metrics, gates and the diff."""
