"""All that knows about devices."""
