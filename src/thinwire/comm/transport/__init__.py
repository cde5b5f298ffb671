"""How bytes travel: torch's collectives, Gloo's special handling, and an elastic run's control channel."""
