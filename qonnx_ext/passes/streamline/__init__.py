"""Savings on the integer graph."""
