"""A step's metadata, checked and brought to the device."""
