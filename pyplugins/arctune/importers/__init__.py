"""Heads and programs of other libraries, as arctune models."""
