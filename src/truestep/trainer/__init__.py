"""The facade: arguments in, a plan and a runtime out."""
