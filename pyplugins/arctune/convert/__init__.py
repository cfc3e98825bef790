"""Backbones in, trained models out."""
