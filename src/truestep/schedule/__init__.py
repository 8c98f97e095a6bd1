"""What is due, and when. Nothing here imports torch."""
