"""What the client, the server and the workers share. It needs only the standard library."""
