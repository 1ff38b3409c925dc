"""Runs requests on a program. It sees token ids, never text."""
