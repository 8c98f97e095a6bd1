"""Option objects that choose the kind of device."""
