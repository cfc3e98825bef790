"""What is installed, what works, and the commands that fix the rest."""
