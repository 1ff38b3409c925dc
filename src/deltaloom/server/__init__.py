"""The HTTP server: several APIs, as thin dialects over one request and one stream of events."""
