"""Number formats, written as graph fragments so that every back end shares them."""
