"""Models, modules and arrays in their files."""
