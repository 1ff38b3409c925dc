"""Several engines behind one address, on Ray Serve, which places, watches and restarts them."""
