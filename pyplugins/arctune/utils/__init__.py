"""What every package may use: safe file replacement, progress bars and optional packages."""
