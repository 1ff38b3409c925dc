"""The command line. Its modules import what is slow only when a command needs it."""
