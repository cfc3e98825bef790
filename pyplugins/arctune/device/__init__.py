"""Bundles: training programs for devices. docs/device.md gives their format."""
