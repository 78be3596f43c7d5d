"""The page at `/`, and the routes and queries behind it."""
