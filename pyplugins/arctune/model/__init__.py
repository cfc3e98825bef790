"""Backbones, the layers that training adds, and the format of the exported file."""
