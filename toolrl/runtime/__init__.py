"""What any command needs while it runs: an event loop, workers, secrets, clients and safe files."""
