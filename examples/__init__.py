"""Examples. They use only the public names of the library."""
