"""The parts of accuracy.py: tasks, backbones, and the methods that it compares."""
