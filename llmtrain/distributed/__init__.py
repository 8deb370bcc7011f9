"""How ranks meet, talk and notice each other's failures. `link`, `tree` and `heartbeat` need no torch."""
