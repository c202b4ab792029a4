"""Traces the code that torch.compile generates back to the model's own modules and lines."""
