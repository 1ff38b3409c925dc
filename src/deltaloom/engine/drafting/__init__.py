"""Guesses tokens for a step to verify. A guess can change the speed, and never the text."""
