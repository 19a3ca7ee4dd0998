"""The kernel for a model's predictions, residuals and scores."""
