"""Stream the events of a Chrome trace out of JSON text, repairing it where it is damaged."""
