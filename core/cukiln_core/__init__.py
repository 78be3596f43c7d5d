"""Values that the client, the server and the workers share. No I/O, and no dependencies."""
