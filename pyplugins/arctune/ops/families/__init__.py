"""One module for each family of ops, named as its folder in plugins/ops.

Each holds the builders, the references, the portable bodies, the hints for `arctune validate`, and
last the descriptions that tie them together.
"""
