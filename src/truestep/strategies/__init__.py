"""Option objects that choose how a run is spread over devices."""
