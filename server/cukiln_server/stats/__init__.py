"""What the farm has done, and how it is doing."""
