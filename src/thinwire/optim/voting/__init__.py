"""Optimizers whose workers vote on signs.

`optimizer.py` is torch's side, `replica.py` takes a step through the transaction, and `ballots.py` packs and
applies. A direction, such as `lion.py` or `muon.py`, says only what to vote for.
"""
