"""One file per algorithm: its rule and its class."""
