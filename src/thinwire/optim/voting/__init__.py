"""Optimizers whose workers vote on signs.

A step goes from `optimizer.py`, which is torch's side, to `replica.py`, which hands the transaction a
`proposal.py`. That has `ballots.py` pack the signs of a direction, such as `lion.py`, and apply the result.
docs/explanation/architecture.md follows a step on through sync/ and exchange/.
"""
