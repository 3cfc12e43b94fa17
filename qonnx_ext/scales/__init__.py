"""The analysis behind scale propagation: each tensor as a function of an integer tensor, by one rule per operator.

Start with `form.py` for what is known about a tensor, then `sweep.py` for the walk, then `rules/`.
"""
