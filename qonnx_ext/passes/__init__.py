"""Rewrites, each a plain function of an Editor. They do not import each other."""
