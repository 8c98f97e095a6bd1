"""The loops. They take what they need as arguments and never import the Trainer."""
