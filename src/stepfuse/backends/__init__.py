"""Ways to run a program. A back end holds no optimizer math."""
