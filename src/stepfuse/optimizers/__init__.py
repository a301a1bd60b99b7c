"""One file per algorithm: its rule, its class and its functional form."""
