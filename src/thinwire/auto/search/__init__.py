"""Chooses a strategy. `selection` profiles the model, ranks the candidates and dry-runs the best."""
