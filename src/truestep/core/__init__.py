"""The classes that users subclass."""
