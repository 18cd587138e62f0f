"""A module for each library whose live objects are read, the table of them, and the walk that uses them."""
