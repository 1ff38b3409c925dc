"""Back ends: each turns a plan and its weights into a `Program`."""
