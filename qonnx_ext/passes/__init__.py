"""Rewrites by stage, each a plain function of an Editor. A pass may use those of its own or an earlier stage."""
