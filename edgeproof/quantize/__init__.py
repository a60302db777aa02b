"""Weights in, integers and scales out. Nothing here knows a file format. Start at `model.py`.

`layout`, `inventory`, `size` and `allocation` import no torch, so that `plan` can use them.
"""
