"""What every package may use: safe file replacement, locks, progress bars and optional packages."""
