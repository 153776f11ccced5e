"""Systems from other libraries' environments, with one module for each library."""
