"""Each benchmark times cuKiln beside a peer in the same run, and prints ratios."""
